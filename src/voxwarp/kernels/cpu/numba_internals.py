"""Every use of Numba's private API, so that a Numba upgrade can break only this module."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global

# Kernels never allocate, so they need no reference counting (`_nrt`). Omitting unused wrappers shortens compilation.
KERNEL_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
INLINE_OPTIONS = KERNEL_OPTIONS | {"no_cpython_wrapper": True}

_cache_directory_lock = threading.Lock()  # `numba.config.CACHE_DIR` is global to the process.


class _FastLoadingCache(FunctionCache):
    """A function cache that loads machine code without refreshing the target context.

    The refresh imports Numba's whole compiler, with SciPy and cffi, which takes 0.3 s.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return super().load_overload(sig, target_context.subtarget(refresh=lambda: None))


def enable_cache(dispatcher: Any, directory: Path) -> None:
    """Cache the machine code of `dispatcher` under `directory`. If no directory is writable, each process compiles."""
    with _cache_directory_lock, suppress(RuntimeError):
        previous_directory = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(directory)
        try:
            dispatcher._cache = _FastLoadingCache(dispatcher.py_func)
        finally:
            numba.config.CACHE_DIR = previous_directory


def get_cpu_features() -> list[str]:
    """Return the LLVM features of Numba's compilation target, such as "+avx2" or "-avx512f"."""
    return cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def register_operator_typing(operator: Any, infer_signature: Callable[[Any], Any]) -> None:
    """Type calls to `operator` with `infer_signature(operand_types)`, which returns None for unsupported types."""

    @infer_global(operator)
    class OperatorTemplate(AbstractTemplate):
        def generic(self, args: Any, kwargs: Any) -> Any:
            return infer_signature(args)


def declare_function(builder: Any, function_type: Any, name: str) -> Any:
    """Return the LLVM function `name`, declaring it in the module of `builder` if necessary."""
    return cgutils.get_or_insert_function(builder.module, function_type, name)


def allocate_stack_slot(builder: Any, llvm_type: Any) -> Any:
    """Return a pointer to a stack variable of `llvm_type`, allocated in the function's entry block."""
    return cgutils.alloca_once(builder, llvm_type)


def unpack_array(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Return the structure of `array`, whose `data` is its address and whose `nitems` is its element count."""
    return context.make_array(array_type)(context, builder, array)


def emit_cast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    """Return the scalar `value` converted from the Numba type `source_type` to `target_type`."""
    return context.cast(builder, value, source_type, target_type)


def emit_tuple(context: Any, builder: Any, tuple_type: Any, values: Sequence[Any]) -> Any:
    """Return the LLVM `values` as a tuple of the Numba type `tuple_type`."""
    return context.make_tuple(builder, tuple_type, values)


def emit_index_error(context: Any, builder: Any, message: str) -> None:
    """Emit code that raises `IndexError(message)` from the compiled function."""
    context.call_conv.return_user_exc(builder, IndexError, (message,))

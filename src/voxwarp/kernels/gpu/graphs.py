"""CUDA graph capture and replay. On small volumes, launching the kernels takes longer than running them."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxwarp.kernels.backend import SamplingMap
from voxwarp.kernels.gpu.launch import DeviceMapping
from voxwarp.kernels.reference import collect_constants

_MAX_GRAPH_COUNT = 8  # Per function. Calls with further signatures run eagerly.
_capture_lock = threading.Lock()  # A capture changes the state of the device's default random generator.
_thread_state = threading.local()


def _get_signature(argument: Any) -> Hashable:
    """Return the part of `argument` that a captured graph depends on."""
    if isinstance(argument, Tensor):
        return argument.shape
    return SamplingMap if isinstance(argument, SamplingMap) else argument


def _create_static_input(argument: Any, device: str) -> Any:
    """Return a copy of `argument` at a device address that stays valid for every replay."""
    if isinstance(argument, Tensor):
        return argument.clone()
    return DeviceMapping.from_mapping(argument, device) if isinstance(argument, SamplingMap) else argument


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Any]
    static_output: Tensor | None
    constants: list[Tensor]  # The graph holds only their addresses.

    def replay(self, arguments: Sequence[Any]) -> Tensor | None:
        for static_input, argument in zip(self.static_inputs, arguments, strict=True):
            if isinstance(static_input, Tensor):
                static_input.copy_(argument)
            elif isinstance(static_input, DeviceMapping):
                static_input.assign(argument)
        self.graph.replay()
        # The graphs of one thread share a memory pool, so the next replay may overwrite `static_output`.
        return None if self.static_output is None else self.static_output.clone()


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Keep the collector from destroying an earlier graph, which CUDA does not permit during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _GraphCaptureContext:
    """The capture stream and memory pool of one thread on one device.

    It replaces `torch.cuda.graph`, which empties the allocator's cache before each capture. That takes longer than
    optimising a whole pyramid level.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.last_graph: torch.cuda.CUDAGraph | None = None  # Keeps the pool alive between captures.

    def run_and_capture(self, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, _CapturedGraph]:
        """Call `function` eagerly, so that its kernels are compiled and its constants uploaded, and then capture it."""
        graph = torch.cuda.CUDAGraph()
        static_inputs = [_create_static_input(argument, self.device) for argument in arguments]
        pool = self.last_graph.pool() if self.last_graph else None
        caller_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream), collect_constants() as constants:
            result = function(*static_inputs)
            with _capture_lock, _suspend_garbage_collection():
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    static_output = function(*static_inputs)
                finally:
                    graph.capture_end()
        caller_stream.wait_stream(self.stream)
        self.last_graph = graph
        return result, _CapturedGraph(graph, static_inputs, static_output, constants)


def _get_capture_context(device: str) -> _GraphCaptureContext:
    contexts = vars(_thread_state)
    if device not in contexts:
        contexts[device] = _GraphCaptureContext(device)
    return contexts[device]


def capture_graph(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """Return `function`, captured as a CUDA graph on the first call with each signature and replayed on later calls."""
    graphs: dict[tuple[Hashable, ...], _CapturedGraph] = {}

    def call_graph(*arguments: Any) -> Any:
        signature = tuple(map(_get_signature, arguments))
        if signature in graphs:
            return graphs[signature].replay(arguments)
        if len(graphs) == _MAX_GRAPH_COUNT:
            return function(*arguments)
        result, graphs[signature] = _get_capture_context(device).run_and_capture(function, arguments)
        return result

    return call_graph

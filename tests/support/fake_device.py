"""A fake GPU, which computes on the CPU but behaves towards the host as a GPU does.

Its tensors report the `meta` device. They cannot be mixed with host tensors or read as arrays, and every operation
that would synchronise with a GPU is recorded.
"""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from voxwarp.kernels.backend import SamplingMap
from voxwarp.kernels.reference import get_constant
from voxwarp.kernels.torch_backend import TorchBackend

aten = torch.ops.aten
_SYNCHRONIZING_OPERATORS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.bincount,
    aten._unique2,
    aten.masked_select,
    aten.equal,
}
_COPY_OPERATORS = {aten._to_copy, aten.copy_}


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device="meta", **layout)
        tensor.host_tensor = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        return torch.nn.Parameter(self.detach().clone()) if self.requires_grad else self.clone()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise RuntimeError(f"{function} ran on the fake device after its test ended, or in another thread.")


class FakeDevice(TorchDispatchMode):
    """Runs the operations on fake tensors, and records them, the transfer sizes and the synchronisations."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.synchronizations = []
        self.upload_sizes = []
        self.download_sizes = []

    def capture_graph(self, function):
        """Return `function`, with assertions that a CUDA graph could replay it.

        From its second call with one signature on, it must make the same operations, and no transfer.
        """
        traces = {}

        def call_function(*arguments):
            signature = tuple(map(_get_signature, arguments))
            for argument in arguments:
                if isinstance(argument, SamplingMap):  # A real graph uploads it before the replay.
                    get_constant(np.hstack([argument.points, argument.vectors]), torch.empty(0, device="meta"))
            transfer_counts = len(self.synchronizations), len(self.upload_sizes)
            first_call_index = len(self.calls)
            result = function(*arguments)
            trace = None
            if signature in traces:
                trace = repr(self.calls[first_call_index:])
                assert (len(self.synchronizations), len(self.upload_sizes)) == transfer_counts
                assert traces[signature] in (None, trace)
            traces[signature] = trace
            return result

        return call_function

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        operator = function.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        has_device_input = any(isinstance(tensor, FakeDeviceTensor) for tensor in tensors)
        has_device_output = has_device_input if kwargs.get("device") is None else kwargs["device"].type == "meta"
        if not (has_device_input or has_device_output):
            return function(*args, **kwargs)
        has_host_input = any(tensor.ndim and not isinstance(tensor, FakeDeviceTensor) for tensor in tensors)
        if operator not in _COPY_OPERATORS and has_host_input:
            raise RuntimeError(f"{function} got tensors of two devices.")
        is_transfer = operator in _COPY_OPERATORS and has_device_input != has_device_output
        is_mask_index = operator is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if operator in _SYNCHRONIZING_OPERATORS or is_mask_index or (is_transfer and not kwargs.get("non_blocking")):
            self.synchronizations.append(str(function))
        if operator is aten._to_copy and is_transfer:
            (self.upload_sizes if has_device_output else self.download_sizes).append(args[0].numel())
        self.calls.append((function, tree_map_only(torch.Tensor, lambda tensor: tuple(tensor.shape), args)))
        host_kwargs = kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        host_args, host_kwargs = tree_map_only(FakeDeviceTensor, lambda tensor: tensor.host_tensor, (args, host_kwargs))
        output = function(*host_args, **host_kwargs)
        if not has_device_output:
            return output
        device_output = tree_map_only(torch.Tensor, FakeDeviceTensor, output)
        return return_and_correct_aliasing(function, args, kwargs, device_output)


def _get_signature(argument):
    return SamplingMap if isinstance(argument, SamplingMap) else getattr(argument, "shape", argument)


class FakeDeviceBackend(TorchBackend):
    def sample_normal(self, shape, rng):
        return FakeDeviceTensor(TorchBackend().sample_normal(shape, rng))

"""Seeded tensors, and a check of which kernel computed a result."""

import torch


def make_noise_tensor(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def has_fused_backward(tensor):
    """Return whether the autograd graph of `tensor` contains one of the fused kernels."""
    pending, visited = [tensor.grad_fn], set()
    while pending:
        visited.add(node := pending.pop())
        pending += [child for child, _ in node.next_functions if child and child not in visited]
    return any(getattr(node, "_forward_cls", type).__module__.startswith("voxwarp.nn.") for node in visited)

"""Memory safety of the CPU kernels, under Numba's bounds checking."""

import os
import subprocess
import sys

import numpy as np
import pytest

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import IDENTITY_MAP, BoundaryMode


def test_extreme_displacements_cause_no_out_of_bounds_access():
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert process.stdout == "bounds are checked\n", process.stderr


def run_kernels(shape, displacement):
    source = np.ones((1, *shape), np.float32)
    field = np.full((3, *shape), displacement, np.float32)
    out = source.copy()
    for border in (BoundaryMode.ZERO, BoundaryMode.EDGE):
        cpu.warp(source, field, IDENTITY_MAP, border, out)
        cpu.compute_warp_field_gradient(source, field, IDENTITY_MAP, border, source, field.copy())
        cpu.accumulate_warp_source_gradient(field, IDENTITY_MAP, border, source, out)
    cpu.warp_cubic(source, field, IDENTITY_MAP, out)
    cpu.invert(field, field, field.copy())
    cpu.warp_labels(source, field, IDENTITY_MAP, True, out)
    cpu.warp_labels(source, field, IDENTITY_MAP, False, out)
    cpu.compute_jacobian_determinants(field, field[:2].copy())
    cpu.compute_label_sums(source, source, field, 2)
    cpu.compute_label_sums_gradient(source, source, field, np.ones((3, 2), np.float32), field.copy())
    cpu.compose(field, field, field.copy())
    cpu.mutual_information(field[:1], source, None, out)


if __name__ == "__main__":  # Numba reads NUMBA_BOUNDSCHECK on import, so the kernels run in a new process.
    for shape in [(3, 4, 19), (1, 5, 1), (1, 1, 1)]:
        for displacement in [np.nan, np.inf, -np.inf, 1e30, -3e9, 0.9]:
            run_kernels(shape, displacement)
    with pytest.raises(IndexError):  # An output with too few channels proves that the checks are enabled.
        cpu.compute_jacobian_determinants(cpu.zeros((3, 1, 1, 1)), cpu.zeros((1, 1, 1, 1)))
    print("bounds are checked")

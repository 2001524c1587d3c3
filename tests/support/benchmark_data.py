"""Small phantoms in the layout of the benchmarks' data directory."""

import h5py
import numpy as np
from phantoms import make_grid, make_head_phantom, make_smooth_deformation, save_image

from voxwarp import Image, LabelMap, nn

VOLUME_GRID = make_grid((16, 16, 25), [6.5, 7.5, 3.6])
SLICE_GRID = make_grid((24, 32, 1), 4.5)
SUBJECT_COUNT = 4
RAW_HEAD_NAMES = ["chris_t1", "chris_PD", "niivue_register_T1_head_ext2", "niivue_register_fmri"]
GPU_SUBJECT_NAMES = ["0001", "0455", "0456", "0457"]  # gpu.py and check_gpu.py select these by name.


def make_subjects(grid):
    """Return the images and label maps of differently deformed heads, with the labels 0 to 15."""
    subjects = []
    for seed in range(SUBJECT_COUNT):
        image, labels = make_head_phantom(grid, make_smooth_deformation(2, seed, flat=grid.ndim == 2))
        subjects.append((image, LabelMap((labels.data + 10) // 10 * (labels.data > 0), grid)))
    return subjects


def write_dataset(directory, subjects, names=None):
    for index, subdirectory_name in enumerate(("images", "labels")):
        (directory / subdirectory_name).mkdir(parents=True)
        for name, subject in zip(names or range(len(subjects)), subjects, strict=False):
            save_image(subject[index], directory / subdirectory_name / f"{name}.nii.gz")


def create_narrow_network():
    """Return an untrained VoxelMorph with one channel per layer, whose field is almost zero."""
    return nn.VoxelMorph(3, (1,) * 4, (1,) * 6)


def write_keras_weights(path):
    """Write an untrained, narrow VoxelMorph in the format of the paper's released weights."""
    parameters = create_narrow_network().state_dict()
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = ["layers"]
        group = file.create_group("layers")
        group.attrs["weight_names"] = list(parameters)
        for name, tensor in parameters.items():
            group[name] = tensor.numpy().transpose(2, 3, 4, 1, 0) if tensor.ndim == 5 else tensor.numpy()


def write_benchmark_data(directory):
    """Write every data set that a benchmark script reads into `directory`."""
    volumes = make_subjects(VOLUME_GRID)
    raw_volumes = [(Image(1000 * image.data, image.grid), labels) for image, labels in volumes]
    for dataset_name in ("acdc", "lpba40", "miccai2012"):
        write_dataset(directory / dataset_name, raw_volumes)
    slices = make_subjects(SLICE_GRID)
    for dataset_name in ("hippocampus", "oasis2d"):  # They are used for training, which is much cheaper in 2-D.
        write_dataset(directory / dataset_name, slices)
    write_dataset(directory / "oasis3d", volumes, GPU_SUBJECT_NAMES)
    ct_volumes = [(Image(1000 * image.data - 1000, image.grid), labels) for image, labels in volumes]
    write_dataset(directory / "lung_ct_pair", ct_volumes, ["baseline", "followup"])
    for name in ("lung_ct_pair/landmarks", "raw_heads", "synthseg", "weights"):
        (directory / name).mkdir()
    for name in ("baseline", "followup"):
        np.savetxt(
            directory / f"lung_ct_pair/landmarks/{name}.txt", 20 * np.eye(3) - 10, header="point\n3", comments=""
        )
    for name, (image, labels) in zip(RAW_HEAD_NAMES, raw_volumes, strict=False):
        save_image(image, directory / f"raw_heads/{name}.nii.gz", np.int16)
        save_image(labels, directory / f"synthseg/{name}.nii.gz")
    write_keras_weights(directory / "weights/cvpr2018_vm2_cc.h5")

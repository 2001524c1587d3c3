"""Run one job with another tool, and print its duration. It runs in the peers' interpreter, and needs no voxwarp.

usage: peers.py JOB ARGUMENT...

JOB is the name of a function in this file. The duration excludes imports and, for a registration, writing the field,
which favours the peer.
"""

import os
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

TOOL_NAMES = {"ants": "ANTsPy", "sitk": "SimpleITK", "monai": "MONAI", "greedy": "greedy"}  # By a job's last word
_LINEAR_MODES = ("rigid", "affine")
_ANTS_TRANSFORM_TYPES = {"aligned": "SyNOnly", "unaligned": "SyN", "rigid": "Rigid", "affine": "Affine"}
_ANTS_TIME_SERIES = 3  # A value of `imagetype`


@contextmanager
def _print_duration():
    start = time.perf_counter()
    yield
    print("seconds", time.perf_counter() - start, flush=True)


def register_with_greedy(fixed, moving, field_path, mode="unaligned", ndim="3"):
    """Register a pair. `mode` is `aligned` or `unaligned` for a deformation, or `rigid` or `affine` for none."""
    import picsl_greedy

    def run_greedy(arguments):
        getattr(picsl_greedy, f"Greedy{ndim}D")().execute(arguments)

    window_radius = "x".join("2" * int(ndim))
    degrees_of_freedom = 6 if mode == "rigid" else 12
    inputs = f"-threads {len(os.sched_getaffinity(0))} -m WNCC {window_radius} -i {fixed} {moving}"
    with tempfile.TemporaryDirectory() as directory:
        matrix_path = "" if mode == "aligned" else f"{directory}/linear.mat"
        with _print_duration():
            if matrix_path:
                run_greedy(f"{inputs} -a -dof {degrees_of_freedom} -ia-image-centers -n 100x50x0 -o {matrix_path}")
            if mode in _LINEAR_MODES:
                return
            initialization = f"-it {matrix_path}" if matrix_path else ""
            run_greedy(f"{inputs} {initialization} -n 100x100x40 -s 1.5vox 0.5vox -wp 0 -o {directory}/u.nii")
        run_greedy(f"-rf {fixed} -r {directory}/u.nii {matrix_path} -rc {field_path}")


def register_with_ants(fixed, moving, field_path, mode="unaligned"):
    """Register a pair. `mode` is as for `register_with_greedy`."""
    import ants

    initial_transform = "identity" if mode == "aligned" else None
    with tempfile.TemporaryDirectory() as directory:
        with _print_duration():
            images = ants.image_read(fixed), ants.image_read(moving)
            result = ants.registration(
                *images, _ANTS_TRANSFORM_TYPES[mode], initial_transform, outprefix=f"{directory}/"
            )
        if mode not in _LINEAR_MODES:
            composite = ants.apply_transforms(*images, result["fwdtransforms"], compose=f"{directory}/composite")
            shutil.move(composite, field_path)


def map_points_rigidly_with_ants(fixed, moving, points_path, output):
    """Register a pair rigidly, and map an .npy file of fixed points in LPS mm. Only the registration is timed."""
    import ants

    images = ants.image_read(fixed), ants.image_read(moving)
    with tempfile.TemporaryDirectory() as directory, _print_duration():
        result = ants.registration(*images, "Rigid", outprefix=f"{directory}/")
        transform = ants.read_transform(result["fwdtransforms"][0])
    np.save(output, [transform.apply_to_point(tuple(point)) for point in np.load(points_path)])


def register_batch_with_ants(fixed, *moving_paths):
    """Run only the registrations of a study or of a multi-atlas segmentation."""
    import ants

    with tempfile.TemporaryDirectory() as directory, _print_duration():
        fixed_image = ants.image_read(fixed)
        for path in moving_paths:
            ants.registration(fixed_image, ants.image_read(path), outprefix=f"{directory}/")


def build_template_with_ants(*image_paths):
    """Build a template with the default three iterations of SyN."""
    import ants

    with _print_duration():
        ants.build_template(image_list=list(map(ants.image_read, image_paths)))


def resample_with_ants(image_path, result_directory, output, interpolator="linear"):
    """Resample an image or a series through a voxwarp result, from file to file."""
    import ants

    with _print_duration():
        reference = ants.image_read(f"{result_directory}/moved.nii.gz")
        moving = ants.image_read(image_path)
        image_type = _ANTS_TIME_SERIES if moving.dimension == 4 else 0
        moved = ants.apply_transforms(reference, moving, [f"{result_directory}/warp.nii.gz"], interpolator, image_type)
        ants.image_write(moved, output)


def transform_table_with_ants(table_path, result_directory, output):
    """Transform a CSV table of points, from file to file."""
    import ants
    import pandas

    with _print_duration():
        moved = ants.apply_transforms_to_points(3, pandas.read_csv(table_path), [f"{result_directory}/warp.nii.gz"])
        moved.to_csv(output, index=False)


def transform_array_with_ants(point_count, result_directory):
    """Transform random points in memory."""
    import ants
    import pandas

    with _print_duration():
        points = np.random.default_rng(0).uniform(-60, 60, (int(point_count), 3))
        table = pandas.DataFrame(points, columns=list("xyz"))
        ants.apply_transforms_to_points(3, table, [f"{result_directory}/warp.nii.gz"])


def _read_field(result_directory):
    import SimpleITK as sitk

    return sitk.ReadImage(f"{result_directory}/warp.nii.gz", sitk.sitkVectorFloat64)


def _resample_image(image, field, interpolator):
    import SimpleITK as sitk

    size = field.GetSize()  # The transform takes over the field's buffer, so the geometry is read first.
    geometry = field.GetOrigin(), field.GetSpacing(), field.GetDirection()
    transform = sitk.DisplacementFieldTransform(field)
    return sitk.Resample(image, size, transform, getattr(sitk, f"sitk{interpolator}"), *geometry)


def resample_with_sitk(image_path, result_directory, output, interpolator="Linear", direction="forward"):
    """Resample an image through a voxwarp result, from file to file. `direction` is `forward` or `inverse`."""
    import SimpleITK as sitk

    with _print_duration():
        field = _read_field(result_directory)
        if direction == "inverse":
            field = sitk.InvertDisplacementField(field)
        image = sitk.ReadImage(image_path, sitk.sitkFloat32 if interpolator == "Linear" else sitk.sitkUnknown)
        sitk.WriteImage(_resample_image(image, field, interpolator), output)


def propagate_labels_with_sitk(labels_path, study_directory, output):
    """Resample atlas labels through the inverse of each result of a study."""
    import SimpleITK as sitk

    with _print_duration():
        labels = sitk.ReadImage(labels_path)
        for result_directory in Path(study_directory).glob("pairs/*"):
            inverse = sitk.InvertDisplacementField(_read_field(result_directory))
            sitk.WriteImage(_resample_image(labels, inverse, "NearestNeighbor"), output)


def invert_with_sitk(result_directory, output=""):
    """Invert a result's field, and write the inverse if `output` is given."""
    import SimpleITK as sitk

    with _print_duration():
        inverse = sitk.InvertDisplacementField(_read_field(result_directory))
        if output:
            sitk.WriteImage(sitk.Cast(inverse, sitk.sitkVectorFloat32), output)


def read_with_sitk(*image_paths):
    """Read images into arrays."""
    import SimpleITK as sitk

    with _print_duration():
        for path in image_paths:
            sitk.GetArrayViewFromImage(sitk.ReadImage(path))


def compute_jacobian_with_sitk(result_directory, output):
    """Compute the Jacobian determinant of a result's field, from file to file."""
    import SimpleITK as sitk

    with _print_duration():
        field = sitk.ReadImage(f"{result_directory}/warp.nii.gz")
        sitk.WriteImage(sitk.DisplacementFieldJacobianDeterminant(field), output)


def copy_with_sitk(image_path, output):
    """Read an image and write it again."""
    import SimpleITK as sitk

    with _print_duration():
        sitk.WriteImage(sitk.ReadImage(image_path), output)


def evaluate_with_sitk(fixed_path, moving_path, result_directory):
    """Resample the moving label map through a result, and score each label."""
    import SimpleITK as sitk

    with _print_duration():
        moved = _resample_image(sitk.ReadImage(moving_path), _read_field(result_directory), "NearestNeighbor")
        arrays = list(map(sitk.GetArrayFromImage, (sitk.ReadImage(fixed_path), moved)))
        _score_labels(arrays, np.intersect1d(*arrays)[1:].tolist())


def score_arrays_with_sitk(input_path, output):
    """Score the `labels` of the arrays `fixed` and `moved` in an .npz file. Only the scoring is timed."""
    import SimpleITK  # noqa: F401 (It is imported before the timer starts.)

    inputs = dict(np.load(input_path))
    with _print_duration():
        scores = _score_labels([inputs["fixed"], inputs["moved"]], inputs["labels"].tolist())
    np.save(output, scores)


def _score_labels(arrays, labels):
    """Return the Dice and the 95th-percentile Hausdorff distance in voxels of each label, within its bounding box."""
    import SimpleITK as sitk

    label_maps = list(map(sitk.GetImageFromArray, arrays))
    scores = []
    for label in labels:
        masks = [sitk.ConstantPad(label_map == label, [1] * 3, [1] * 3) for label_map in label_maps]
        shape_filter = sitk.LabelShapeStatisticsImageFilter()
        shape_filter.ComputePerimeterOff()
        shape_filter.Execute(masks[0] | masks[1])
        start, size = np.reshape(shape_filter.GetBoundingBox(1), (2, 3))
        masks = [sitk.RegionOfInterest(mask, (size + 2).tolist(), (start - 1).tolist()) for mask in masks]
        surfaces = [sitk.BinaryContour(mask) for mask in masks]
        distance_maps = [sitk.SignedMaurerDistanceMap(surface, squaredDistance=False) for surface in surfaces]
        directed_distances = [
            sitk.GetArrayFromImage(distance_map)[sitk.GetArrayFromImage(surface) > 0].clip(0)
            for distance_map, surface in zip(distance_maps, surfaces[::-1], strict=True)
        ]
        fixed, moved = (sitk.GetArrayFromImage(mask) > 0 for mask in masks)
        hd95 = max(np.percentile(distances, 95) for distances in directed_distances) if moved.any() else np.nan
        scores.append([2 * (fixed & moved).sum() / (fixed.sum() + moved.sum()), hd95])
    return np.array(scores)


def train_with_monai(step_count, *image_paths):
    """Train MONAI's VoxelMorph on two pairs per step, with no alignment, augmentation or validation."""
    import torch
    from monai import losses, transforms
    from monai.networks.nets import VoxelMorph

    with _print_duration():
        load_image = transforms.Compose(
            [
                transforms.LoadImage(ensure_channel_first=True),
                transforms.ScaleIntensity(),
                transforms.ResizeWithPadOrCrop((48, 64, 48)),
            ]
        )
        images = torch.stack([load_image(path).as_tensor() for path in image_paths])
        network = VoxelMorph()
        optimizer = torch.optim.Adam(network.parameters())
        lncc = losses.LocalNormalizedCrossCorrelationLoss(3, 9)
        for _ in range(int(step_count)):
            fixed, moving = images[torch.randperm(len(images))[:4]].chunk(2)
            moved, field = network(moving, fixed)
            optimizer.zero_grad()
            (lncc(moved, fixed) + losses.DiffusionLoss()(field)).backward()
            optimizer.step()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

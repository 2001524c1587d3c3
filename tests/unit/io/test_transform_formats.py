"""The transform formats of other tools. The library of each format's owner writes the input, or reads the export."""

import shutil
import struct
import tracemalloc
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import surfa
from fsl.data.image import Image as FslImage
from fsl.transform import fnirt, nonlinear
from itk_oracle import SAMPLE_POINTS, read_itk_field, transform_with_itk
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import (
    LPS,
    apply_matrix,
    compute_voxel_centres,
    make_affine,
    make_grid,
    make_smooth_deformation,
    save_image,
)
from scipy import ndimage

import voxwarp
from voxwarp import Affine, Dense, Image, InputError, InputWarning, invert
from voxwarp.io.transforms import itk
from voxwarp.io.transforms.readers import read_transform
from voxwarp.kernels.torch_backend import TorchBackend
from voxwarp.operations.transform_spec import resolve_transforms

TOLERANCE_MM = 0.001
PEER_FILES = Path(__file__).parents[2] / "fixtures/peers"
FIXED = make_grid((14, 16, 12), [4, 4.5, 5], (8, 5, -10))
MOVING = make_grid((15, 13, 17), [-5, 6, 4.5], (70, 10, 0), (3, -2, 4))
MATRIX = make_affine((12, -8, 15), (2, -3, 1), [1.05, 0.95, 1])
CENTRES = compute_voxel_centres(FIXED)
MATCHES = apply_matrix(MATRIX, make_smooth_deformation(2)(CENTRES))
FIELD = Dense.from_displacement(MATCHES - CENTRES, FIXED)
GRIDS = {"source": MOVING, "reference": FIXED}


def load_transform(spec, source=MOVING, target=FIXED):
    return resolve_transforms(spec, source=source, target=target).transform


def write_nifti(path, data, affine=FIXED.affine, **header_fields):
    image = nib.Nifti1Image(np.asarray(data, np.float32), affine)
    for key, value in header_fields.items():
        image.header[key] = value
    image.to_filename(path)
    return path


def make_fsl_image(grid):
    return FslImage(nib.Nifti1Image(np.zeros(grid.shape, np.float32), grid.affine))


def make_surfa_geometry(grid):
    return surfa.ImageGeometry(grid.shape, vox2world=np.array(grid.affine))


def make_itk_spline(ndim=3, order=3):
    spline = sitk.BSplineTransform(ndim, order)
    spline.SetTransformDomainMeshSize([3, 4, 2][:ndim])
    spline.SetTransformDomainPhysicalDimensions([50, 60, 55][:ndim])
    spline.SetTransformDomainOrigin([-20, -35, -25][:ndim])
    spline.SetTransformDomainDirection(make_affine((5 * (ndim == 3), 0, 12))[:ndim, :ndim].ravel())
    spline.SetParameters(np.random.default_rng(0).normal(0, 2, spline.GetNumberOfParameters()))
    return spline


FIELD_EXPORTS = [
    *(("itk", name) for name in ("a.nii.gz", "a.nrrd", "a.mha", "a.h5")),
    *(("freesurfer", name) for name in ("a.nii.gz", "a.mgz", "a.mgh")),
    *((convention, "a.nii") for convention in ("fsl", "spm", "niftyreg", "learn2reg", "voxelmorph")),
    *[("learn2reg", "a.npz"), ("voxelmorph", "a.npz"), ("elastix", "a.txt")],
]


@pytest.mark.parametrize(("convention", "name"), FIELD_EXPORTS)
def test_exported_field_is_read_back_without_a_prefix(tmp_path, convention, name):
    voxwarp.convert(FIELD, tmp_path / name, convention, **GRIDS)
    assert_allclose(load_transform(tmp_path / name)(CENTRES), MATCHES, atol=TOLERANCE_MM)


@pytest.mark.parametrize("tilt_degrees", [0, 90])
@pytest.mark.parametrize(("convention", "name"), FIELD_EXPORTS)
def test_exported_field_between_two_slices_is_read_back(tmp_path, convention, name, tilt_degrees):
    tilt = make_affine((tilt_degrees, 0, 0))
    fixed = make_grid((9, 11), 3, (0, 0, 10)).apply_affine(tilt)
    moving = make_grid((22, 20), 3, (0, 0, -20), (0, 0, 12)).apply_affine(tilt)
    field = Affine(tilt @ make_affine((0, 0, 15), (2, -3, 12)) @ tilt.T).on(fixed)
    voxwarp.convert(field, tmp_path / name, convention, source=moving, reference=fixed)
    image = Image(np.random.default_rng(0).uniform(1, 2, moving.data_shape), moving)
    actual = voxwarp.apply(image, tmp_path / name, reference=fixed)
    assert actual.data.min() >= 1
    assert_allclose(actual.data, voxwarp.apply(image, field).data, atol=1e-3)


@pytest.mark.parametrize(
    ("convention", "prefix", "name"), [("itk", "", "a.h5"), ("elastix", "", "a.txt"), ("niftyreg", "ras:", "a.txt")]
)
def test_exported_matrix_is_read_back(tmp_path, convention, prefix, name):
    voxwarp.convert(Affine(MATRIX), tmp_path / name, convention, **GRIDS)
    assert_allclose(load_transform(f"{prefix}{tmp_path / name}").matrix, MATRIX, atol=1e-8)


def test_matrix_is_exported_as_a_field_without_quantisation(tmp_path):
    voxwarp.convert(Affine(MATRIX), tmp_path / "a.nii", **GRIDS)
    points = CENTRES.reshape(-1, 3)[::7]
    actual = transform_with_itk(read_itk_field(tmp_path / "a.nii"), points)
    assert_allclose(actual, apply_matrix(MATRIX, points), atol=TOLERANCE_MM)


# ITK and ANTs


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.h5"])
def test_simpleitk_reads_the_exported_field(tmp_path, name):
    voxwarp.convert(FIELD, path := tmp_path / name)
    transform = sitk.ReadTransform(path) if name == "a.h5" else read_itk_field(path)
    assert_allclose(transform_with_itk(transform, SAMPLE_POINTS / 2), FIELD(SAMPLE_POINTS / 2), atol=TOLERANCE_MM)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
def test_field_that_simpleitk_wrote_is_read(tmp_path, name):
    reference = sitk.ReadImage(save_image(Image(np.zeros(FIXED.shape), FIXED), tmp_path / "fixed.nii"))
    field = sitk.GetImageFromArray((LPS * (MATCHES - CENTRES)).transpose(2, 1, 0, 3), isVector=True)
    field.CopyInformation(reference)
    sitk.WriteImage(field, tmp_path / name)
    assert_allclose(load_transform(tmp_path / name)(CENTRES), MATCHES, atol=TOLERANCE_MM)


@pytest.mark.parametrize(("name", "order"), [("a.tfm", 3), ("a.h5", 3), ("a.mat", 3), ("a.tfm", 2), ("a.tfm", 1)])
def test_spline_maps_points_as_in_simpleitk(tmp_path, name, order):
    expected = make_itk_spline(order=order)
    if name != "a.mat":
        expected = sitk.CompositeTransform([sitk.Euler3DTransform((3, 4, 5), 0.1, 0.2, -0.1, (1, 2, 3)), expected])
    sitk.WriteTransform(expected, tmp_path / name)
    points = 1.5 * SAMPLE_POINTS  # Some are outside the spline's domain.
    assert_allclose(load_transform(tmp_path / name)(points), transform_with_itk(expected, points), atol=TOLERANCE_MM)


def test_planar_spline_maps_points_as_in_simpleitk(tmp_path):
    sitk.WriteTransform(spline := make_itk_spline(2), tmp_path / "a.tfm")
    expected = LPS * [(*spline.TransformPoint(point[:2]), point[2]) for point in (LPS * SAMPLE_POINTS).tolist()]
    assert_allclose(load_transform(tmp_path / "a.tfm")(SAMPLE_POINTS), expected, atol=TOLERANCE_MM)


@pytest.mark.parametrize("order", [2, 3])
def test_spline_and_its_inverse_are_the_same_with_pytorch(tmp_path, order):
    sitk.WriteTransform(make_itk_spline(order=order), tmp_path / "a.tfm")
    spline = load_transform(tmp_path / "a.tfm")
    grid = make_grid((5, 6, 4), 4)
    for transform in (spline, invert(spline)):
        assert_allclose(transform.on(grid, TorchBackend("cpu")).vectors, transform.on(grid).vectors, atol=TOLERANCE_MM)


def test_inverse_spline_is_undone_by_simpleitk(tmp_path):
    sitk.WriteTransform(spline := make_itk_spline(), tmp_path / "a.tfm")
    points = SAMPLE_POINTS / 2
    restored = transform_with_itk(spline, invert(load_transform(tmp_path / "a.tfm"))(points))
    assert_allclose(restored, points, atol=TOLERANCE_MM)


@pytest.mark.parametrize(
    ("class_name", "ndim", "parameter_count"),
    [(name, ndim, count) for name, counts in itk._PARAMETER_COUNTS.items() for ndim, count in counts.items()],
)
def test_linear_class_maps_points_as_in_simpleitk(tmp_path, class_name, ndim, parameter_count):
    def write_file(count):
        parameters = " ".join(map(str, np.linspace(0.2, 0.5, count)))
        text = (
            f"Transform: {class_name}_double_{ndim}_{ndim}\nParameters: {parameters}\nFixedParameters:{' 4' * ndim}\n"
        )
        (tmp_path / "a.tfm").write_text(f"#Insight Transform File V1.0\n{text}")
        return tmp_path / "a.tfm"

    expected = sitk.ReadTransform(path := write_file(parameter_count))
    assert expected.GetNumberOfParameters() == parameter_count
    actual = LPS * read_transform(path).transform(LPS * [1, 2, 3])
    assert_allclose(actual[:ndim], expected.TransformPoint((1, 2, 3)[:ndim]))
    with pytest.raises(InputError, match=f"of {parameter_count} parameters"):
        read_transform(write_file(abs(parameter_count - 1)))


def test_bulk_transform_is_added_to_an_itk3_spline(tmp_path):
    sitk.WriteTransform(spline := make_itk_spline(), path := tmp_path / "a.tfm")
    sitk.WriteTransform(bulk := sitk.Euler3DTransform((0, 0, 0), 0.1, 0.2, 0, (1, 2, 3)), tmp_path / "bulk.tfm")
    text = path.read_text().replace("BSplineTransform", "BSplineDeformableTransform")
    path.write_text(text + (tmp_path / "bulk.tfm").read_text())
    expected = transform_with_itk(spline, SAMPLE_POINTS) + transform_with_itk(bulk, SAMPLE_POINTS) - SAMPLE_POINTS
    assert_allclose(load_transform(path)(SAMPLE_POINTS), expected, atol=TOLERANCE_MM)


def test_hdf5_list_is_composed_for_one_volume(tmp_path):
    steps = [sitk.TranslationTransform(3, (1, 2, 3)), sitk.Euler3DTransform((0, 0, 0), 0.3, 0, 0)]
    sitk.WriteTransform(composite := sitk.CompositeTransform(steps), path := tmp_path / "list.h5")
    with h5py.File(path, "a") as file:
        del file["TransformGroup/0"]
    with pytest.warns(InputWarning, match="2 separate transforms"):
        transform = load_transform(path)
    assert_allclose(transform(SAMPLE_POINTS), transform_with_itk(composite, SAMPLE_POINTS), atol=1e-8)


@pytest.mark.parametrize("tool", ["ants", "spm"])
def test_voxels_without_a_match_get_the_fill_value(tmp_path, tool):
    values = (LPS * (MATCHES - CENTRES) if tool == "ants" else MATCHES)[:, :, :, None].copy()
    values[3:6, 4:9] = np.finfo(np.float32).max if tool == "ants" else np.nan
    path = write_nifti(tmp_path / "a.nii", values, intent_code=1007, intent_name="Mapping" * (tool == "spm"))
    image = Image(np.random.default_rng(0).uniform(1, 2, MOVING.shape), MOVING)
    expected = voxwarp.apply(image, FIELD, fill=-1).data
    assert (expected[3:6, 4:9] > 0).any()
    expected[3:6, 4:9] = -1
    assert_allclose(voxwarp.apply(image, path, fill=-1).data, expected, atol=1e-3)
    assert_allclose(voxwarp.apply(image, [path, Affine(np.eye(4))], reference=FIXED, fill=-1).data, expected, atol=1e-3)
    assert np.abs(voxwarp.jacobian(path).data).max() < 5


# elastix, NiftyReg and SPM


@pytest.mark.parametrize("name", ["elastix/TransformParameters.3.txt", "niftyreg/cpp.nii.gz"])
def test_points_are_mapped_as_by_the_tool_that_wrote_the_file(name):
    actual = load_transform(PEER_FILES / name)(np.load(PEER_FILES / "points.npy"))
    assert_allclose(actual, np.load((PEER_FILES / name).with_name("expected.npy")), atol=TOLERANCE_MM)


def test_elastix_file_gives_the_fixed_grid():
    grid = read_transform(PEER_FILES / "elastix/TransformParameters.0.txt").target
    voxels = grid.to_voxels(np.load(PEER_FILES / "points.npy"))
    assert grid.shape == (18, 20, 16)
    assert_allclose(voxels, voxels.round(), atol=1e-4)


def test_initial_transform_of_elastix_is_an_input_that_must_exist(tmp_path):
    directory = Path(shutil.copytree(PEER_FILES / "elastix", tmp_path / "moved"))
    last_path, first_path = directory / "TransformParameters.2.txt", directory / "TransformParameters.0.txt"
    with pytest.raises(InputError, match="is an input"):
        voxwarp.convert(last_path, first_path, overwrite=True)
    first_path.unlink()
    with pytest.raises(InputError, match=r"TransformParameters\.0\.txt', which does not exist"):
        load_transform(last_path)


def test_elastix_transforms_are_added_on_request(tmp_path):
    (tmp_path / "first.toml").write_text('Transform = "TranslationTransform"\nTransformParameters = [1, 2, 3.5]\n')
    (tmp_path / "second.txt").write_text(
        '// A comment\n(Transform "AffineTransform")\n(TransformParameters 2 0 0 0 2 0 0 0 2 0 0 0) // Another\n'
        '(CenterOfRotationPoint 0 0 0)\n(InitialTransformParametersFileName "C:\\run\\first.toml")\n'
        '(HowToCombineTransforms "Add")\n'
    )
    assert_allclose(load_transform(tmp_path / "second.txt")([1, 1, 1]), [1, 0, 5.5])


@pytest.mark.parametrize("line_ending", ["\r", "\r\n"])
def test_elastix_file_is_read_with_any_line_ending(tmp_path, line_ending):
    original_path = PEER_FILES / "elastix/TransformParameters.0.txt"
    (tmp_path / "a.txt").write_text(original_path.read_text(), "utf-8-sig", newline=line_ending)
    assert_array_equal(load_transform(tmp_path / "a.txt").matrix, load_transform(original_path).matrix)


@pytest.mark.parametrize(
    ("prefix", "name", "is_absolute", "header_fields"),
    [
        ("", "a.nii", True, {"intent_code": 1007, "intent_name": "Mapping"}),
        ("", "y_T1.nii", True, {}),
        ("spm:", "a.nii", True, {}),
        ("", "a.nii", True, {"intent_code": 1007, "intent_name": "NREG_TRANS", "intent_p1": 0}),
        ("", "a.nii", False, {"intent_code": 1007, "intent_name": "NREG_TRANS", "intent_p1": 1}),
        ("ras:", "a.nii", False, {}),
    ],
)
def test_ras_field_is_read_by_its_header_or_prefix(tmp_path, prefix, name, is_absolute, header_fields):
    path = write_nifti(tmp_path / name, (MATCHES - CENTRES * (not is_absolute))[:, :, :, None], **header_fields)
    assert_allclose(load_transform(f"{prefix}{path}")(CENTRES), MATCHES, atol=TOLERANCE_MM)


# FSL


def test_fslpy_reads_the_exported_warp(tmp_path):
    voxwarp.convert(FIELD, tmp_path / "a.nii", "fsl", **GRIDS)
    warp = fnirt.readFnirt(str(tmp_path / "a.nii"), make_fsl_image(MOVING), make_fsl_image(FIXED), "relative")
    actual = nonlinear.convertDeformationType(fnirt.fromFnirt(warp), "absolute")
    assert_allclose(actual, MATCHES, atol=TOLERANCE_MM)


@pytest.mark.parametrize("warp_type", ["absolute", "relative"])
def test_warp_that_fslpy_wrote_is_read(tmp_path, warp_type):
    moving = make_grid((15, 13, 17), [-5, 6, 4.5], (7, 10, 0))
    fixed_image = make_fsl_image(FIXED)
    values = MATCHES - CENTRES * (warp_type == "relative")
    spaces = {"srcSpace": "world", "refSpace": "world", "defType": warp_type}
    field = nonlinear.DeformationField(values, make_fsl_image(moving), fixed_image, header=fixed_image.header, **spaces)
    path = write_nifti(tmp_path / "a.nii", fnirt.toFnirt(field).data)
    assert_allclose(load_transform(f"fsl:{path}", moving)(CENTRES), MATCHES, atol=TOLERANCE_MM)


def test_warp_is_applied_to_a_finer_reference_in_fsl_coordinates(tmp_path):
    voxwarp.convert(FIELD, tmp_path / "a.nii", "fsl", **GRIDS)
    finer_affine = make_affine(shift=(30, 0, 0)) @ FIXED.affine @ np.diag([0.5, 0.5, 0.5, 1])  # FSL ignores the origin.
    finer = voxwarp.Grid(tuple(2 * np.array(FIXED.shape) - 1), finer_affine)
    actual = load_transform(tmp_path / "a.nii", target=finer)(compute_voxel_centres(finer)[::2, ::2, ::2])
    assert_allclose(actual, MATCHES, atol=TOLERANCE_MM)


def test_fnirt_coefficients_are_read_as_by_fslpy(tmp_path):
    fixed = make_grid((14, 16, 12), [-4, 4.5, 5], (8, 5, -10))
    coefficients = nib.Nifti1Image(np.random.default_rng(0).normal(0, 2, (6, 7, 6, 3)).astype(np.float32), None)
    coefficients.set_qform(nib.affines.from_matvec(4 * np.eye(3), fixed.shape), 1)
    coefficients.set_sform(MATRIX, 1)
    coefficients.header.set_zooms((4, 4, 4, 1))
    for key, value in zip(("code", "p1", "p2", "p3"), (2007, *fixed.spacing), strict=True):
        coefficients.header[f"intent_{key}"] = value
    coefficients.to_filename(path := tmp_path / "coefficients.nii")
    expected = fnirt.fromFnirt(fnirt.readFnirt(str(path), make_fsl_image(MOVING), make_fsl_image(fixed)))
    points = compute_voxel_centres(fixed)
    assert_allclose(load_transform(path, target=fixed)(points) - points, expected.data, atol=TOLERANCE_MM)


def test_flirt_matrix_of_a_header_without_orientation_is_not_mirrored(tmp_path):
    image = nib.Nifti1Image(np.random.default_rng(0).random((8, 6, 5), np.float32), None)
    image.header.set_zooms((2, 2, 2))
    image.to_filename(path := tmp_path / "plain.nii")
    np.savetxt(tmp_path / "a.fsl", make_affine(shift=(4, 0, 0)))
    with pytest.warns(InputWarning, match="no orientation"):
        moved = voxwarp.apply(path, tmp_path / "a.fsl", reference=path)
        voxwarp.convert(tmp_path / "a.fsl", tmp_path / "warp.nii", "fsl", source=path, reference=path)
        warped = voxwarp.apply(path, tmp_path / "warp.nii", reference=path)
    assert_allclose(moved.data[2:], image.dataobj[:-2], atol=1e-5)
    assert_allclose(warped.data, moved.data, atol=1e-5)
    assert nib.load(tmp_path / "warp.nii").header["sform_code"] == 0


def test_consecutive_fsl_transforms_need_no_image_between_them(tmp_path):
    middle = make_grid((9, 10, 11), 7, (0, 20, 0))
    first = Affine(make_affine((3, 0, 9), (1, 0, 2)))
    voxwarp.convert(first, tmp_path / "a.fsl", "fsl", source=MOVING, reference=middle)
    voxwarp.convert(FIELD, tmp_path / "b.nii", "fsl", source=middle, reference=FIXED)
    actual = load_transform([tmp_path / "a.fsl", tmp_path / "b.nii"])(CENTRES)
    assert_allclose(actual, first(MATCHES), atol=TOLERANCE_MM)


# FreeSurfer


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mgz"])
def test_surfa_reads_the_exported_warp(tmp_path, monkeypatch, name):
    monkeypatch.setattr(np, "fromstring", np.frombuffer)  # surfa 0.6.3 uses its binary mode, which NumPy has removed.
    voxwarp.convert(FIELD, tmp_path / name, "freesurfer", **GRIDS)
    warp = surfa.load_warp(str(tmp_path / name))
    assert_allclose(MOVING.to_world(warp.convert(surfa.Warp.Format.abs_crs).data), MATCHES, atol=TOLERANCE_MM)
    assert_allclose(warp.target.vox2world.matrix, FIXED.affine, atol=TOLERANCE_MM)


@pytest.mark.parametrize(("name", "value_format"), [("a.nii.gz", 3), *(("a.mgz", code) for code in range(4))])
def test_warp_that_surfa_wrote_is_read(tmp_path, name, value_format):
    moving = MOVING.apply_affine(np.eye(4) + 0.1 * np.eye(4, k=1))  # Sheared
    geometries = map(make_surfa_geometry, (moving, FIXED))
    warp = surfa.Warp(MATCHES.astype(np.float32), *geometries, format=surfa.Warp.Format.abs_ras)
    warp.convert(value_format).save(str(tmp_path / name))
    loaded = read_transform(tmp_path / name)
    assert loaded.source.matches(moving)
    assert_allclose(loaded.transform(CENTRES), MATCHES, atol=TOLERANCE_MM)


def test_mgz_field_without_a_warp_header_needs_a_prefix(tmp_path):
    nib.MGHImage((MATCHES - CENTRES).astype(np.float32), FIXED.affine).to_filename(path := tmp_path / "a.mgz")
    with pytest.raises(InputError, match="Write ras:"):
        load_transform(path)
    assert_allclose(load_transform(f"ras:{path}")(CENTRES), MATCHES, atol=TOLERANCE_MM)


# Learn2Reg and VoxelMorph

VOXEL_DISPLACEMENTS = MOVING.to_voxels(MATCHES) - FIXED.to_voxels(CENTRES)


@pytest.mark.parametrize(("convention", "key"), [("learn2reg", "arr_0"), ("voxelmorph", "vol")])
def test_archive_has_the_key_that_its_tool_reads(tmp_path, convention, key):
    voxwarp.convert(FIELD, tmp_path / "a.npz", convention, **GRIDS)
    with np.load(tmp_path / "a.npz") as arrays:
        assert arrays.files == [key]
        assert_allclose(arrays[key], VOXEL_DISPLACEMENTS, atol=1e-4)


def test_voxel_field_of_a_slice_has_two_components(tmp_path):
    grid = make_grid((9, 11), 2)
    voxwarp.convert(
        Affine(make_affine(shift=(2, -4, 0))), tmp_path / "a.nii", "voxelmorph", source=grid, reference=grid
    )
    assert_array_equal(nib.load(tmp_path / "a.nii").get_fdata().squeeze(), np.broadcast_to([1, -2], (9, 11, 2)))


@pytest.mark.parametrize("component_axis", [0, 3])
def test_header_of_a_voxel_field_is_ignored(tmp_path, component_axis):
    path = write_nifti(tmp_path / "a.nii", np.moveaxis(VOXEL_DISPLACEMENTS, 3, component_axis), np.eye(4))
    assert_allclose(load_transform(f"learn2reg:{path}")(CENTRES), MATCHES, atol=TOLERANCE_MM)


def test_half_resolution_archive_is_upsampled_as_by_learn2reg(tmp_path):
    field = np.moveaxis(VOXEL_DISPLACEMENTS[::2, ::2, ::2], 3, 0).astype(np.float16)
    np.savez_compressed(tmp_path / "a.npz", field)
    upsampled = np.stack([ndimage.zoom(component.astype(np.float32), 2, order=2) for component in field], -1)
    expected = MOVING.to_world(FIXED.to_voxels(CENTRES) + upsampled)
    assert_allclose(load_transform(tmp_path / "a.npz")(CENTRES), expected, atol=TOLERANCE_MM)


# Rejections

UNSUPPORTED_FILES = {
    "spline.tfm": (
        b"#Insight Transform File V1.0\nTransform: ThinPlateSplineKernelTransform_double_3_3\n",
        "ThinPlate",
    ),
    "stack.txt": (b'(Transform "AffineLogTransform")\n(TransformParameters 0)\n', "transformix -def all"),
    "settings.txt": (b'(Transform "AffineTransform")\n', "has no TransformParameters"),
    "T1_sn.mat": (b"MATLAB 5.0 MAT-file".ljust(200), "not in a transform format"),
    "empty.tfm": (b"", "is empty"),
    "afni.aff12.1D": (b"1 0 0 0 0 1 0 0 0 0 1 0\n", "not in a transform format"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_file_of_an_unsupported_type_is_not_called_corrupt(tmp_path, name):
    content, expected_message = UNSUPPORTED_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=expected_message) as error:
        read_transform(tmp_path / name)
    assert "corrupt" not in str(error.value).removeprefix(str(tmp_path))


@pytest.mark.parametrize(
    ("header_fields", "expected_message"),
    [({}, "does not state the convention"), ({"intent_name": "NREG_TRANS", "intent_p1": 5}, "reg_transform -def")],
)
def test_field_of_an_unknown_meaning_is_rejected(tmp_path, header_fields, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_transform(write_nifti(tmp_path / "a.nii", MATCHES[:, :, :, None], **header_fields))


OVERSIZED_FILES = {
    "a.mgh": struct.pack(">7ih15f", 0x301, 900, 900, 900, 3, 3, 1, 1, 1, 1, 1, *np.eye(3).flat, 0, 0, 0).ljust(400),
    "a.tfm": b"Transform: BSplineTransform_double_3_3\nFixedParameters: 900 900 900 0 0 0 1 1 1 1 0 0 0 1 0 0 0 1\n",
    "a.txt": b'(Transform "BSplineTransform")\n(TransformParameters 0)\n(GridSize 900 900 900)\n',
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_declared_size_is_not_allocated(tmp_path, name):
    (tmp_path / name).write_bytes(OVERSIZED_FILES[name])
    tracemalloc.start()
    with pytest.raises(InputError, match="truncated file"):
        read_transform(tmp_path / name)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**24


def test_hdf5_file_with_unwritten_chunks_is_truncated(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("TransformGroup/0")
        group["TransformType"] = [b"DisplacementFieldTransform_double_3_3"]
        parameters = group.create_dataset("TransformParameters", (10**6,), float, chunks=(10**4,), compression="gzip")
        parameters[: 10**4] = np.random.default_rng(0).random(10**4)
    with pytest.raises(InputError, match="declares 8000000 bytes of data, but the file holds 80000"):
        read_transform(tmp_path / "a.h5")


def test_hdf5_file_with_a_corrupt_heap_is_rejected(tmp_path):
    sitk.WriteTransform(sitk.AffineTransform(3), path := tmp_path / "a.h5")
    content = bytearray(path.read_bytes())
    first_object = content.index(b"GCOL") + 16
    content[first_object : first_object + 16] = bytes(16)  # An object of no size, on which the library would hang
    path.write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        read_transform(path)

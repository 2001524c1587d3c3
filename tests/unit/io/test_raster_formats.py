"""PNG, JPEG and TIFF files, against tifffile, Pillow and SimpleITK."""

import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image as Pillow
from PIL import ImageOps

from voxwarp import Affine, InputError, InputWarning, apply, make_image, read_image, read_labels, write_image
from voxwarp.geometry.grid import build_affine
from voxwarp.io.images.dispatch import read_grid
from voxwarp.io.images.series import open_series
from voxwarp.io.subjects import Subject
from voxwarp.training.dataset import read_subject_labels

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 100, (32, 48), np.uint8)
COLORS = RNG.integers(0, 4096, (32, 48, 3), np.uint16)
STACK = RNG.integers(0, 999, (5, 32, 48), np.uint16)
LABELS = np.repeat(np.repeat(np.uint8([[0, 0, 0, 0], [0, 1, 2, 0], [0, 0, 0, 0]]), 8, 0), 8, 1)
PALETTE = [0, 0, 0, 255, 0, 0, 0, 255, 0]
IDENTITY = Affine(np.eye(4))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">u2", ">f4"])
def test_tiff_keeps_every_sample_type(tmp_path, dtype):
    limits = np.finfo(dtype) if "f" in dtype else np.iinfo(dtype)
    pixels = np.array([[limits.min, limits.max, 1], [2, 3, 4]], dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    image = read_image(tmp_path / "a.tif")
    assert image.data.T.tolist() == pixels.tolist()
    write_image(image, tmp_path / "b.tif")
    assert tifffile.imread(tmp_path / "b.tif").tolist() == pixels.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True},
        {"compression": "zstd", "tile": (16, 16), "bigtiff": True},
        {"compression": "packbits", "planarconfig": "separate"},
    ],
    ids=lambda options: options["compression"],
)
def test_compressed_tiff_keeps_16_bit_colour(tmp_path, options):
    stored = np.moveaxis(COLORS, 2, 0) if "planarconfig" in options else COLORS
    tifffile.imwrite(path := tmp_path / "a.tif", stored, photometric="rgb", **options)
    assert_array_equal(read_image(path).pixels, COLORS.swapaxes(0, 1))


@pytest.mark.parametrize("name", ["b.png", "b.tif"])
def test_16_bit_colour_png_is_resampled_with_16_bits(tmp_path, name):
    sitk.WriteImage(sitk.GetImageFromArray(COLORS, isVector=True), path := tmp_path / "a.png")
    apply(path, IDENTITY, tmp_path / name, reference=path)
    assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / name)), COLORS)


def test_nearest_interpolation_keeps_colours(tmp_path):
    (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(COLORS))
    assert_array_equal(apply(path, IDENTITY, reference=path, interpolation="nearest").pixels, COLORS.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", "jpeg"), ("YCbCr", "jpeg"), ("RGBA", "tiff_lzw"), ("CMYK", None), ("LA", None), ("1", "group4")],
)
def test_tiff_colour_spaces_match_pillow(tmp_path, mode, compression):
    source = Pillow.fromarray(np.dstack([(COLORS // 16).astype("u1"), GREY])).convert(mode)
    source.save(path := tmp_path / "a.tif", compression=compression)
    with Pillow.open(path) as file:
        colors = (file.convert("L") if mode == "LA" else file).convert("RGBA")
    expected = Pillow.alpha_composite(Pillow.new("RGBA", colors.size, "white"), colors).convert("RGB")
    pixels = np.atleast_3d(read_image(path).pixels).swapaxes(0, 1)
    assert np.abs(pixels - np.asarray(expected, int)).max() <= 1


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_tag_matches_pillow(tmp_path, name, orientation):
    exif = Pillow.Exif()
    exif[274] = orientation
    Pillow.fromarray(GREY).save(path := tmp_path / name, exif=exif)
    with path.open("rb") as file:
        assert_array_equal(read_image(path).data.T, ImageOps.exif_transpose(Pillow.open(file)))


@pytest.mark.parametrize(
    ("resolution", "unit", "expected_mm"),
    [
        ((200, 100), "CENTIMETER", [0.05, 0.1]),
        ((2540, 2540), "INCH", [0.01, 0.01]),
        ((72, 72), "INCH", [1, 1]),
        ((37.8, 37.8), "CENTIMETER", [1, 1]),
        ((5, 5), "NONE", [1, 1]),
    ],
)
def test_tiff_resolution_gives_the_spacing(tmp_path, resolution, unit, expected_mm):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, resolution=resolution, resolutionunit=unit)
    assert_allclose(read_grid(path).spacing[:2], expected_mm)
    assert_allclose(read_image(path, spacing=3).grid.spacing[:2], 3)
    write_image(read_image(path), tmp_path / "b.tif")
    assert_allclose(sitk.ReadImage(tmp_path / "b.tif").GetSpacing(), expected_mm, rtol=1e-6)


def test_training_labels_get_the_pixel_size_of_their_tiff_image(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", LABELS, resolution=(200, 200), resolutionunit="CENTIMETER")
    Pillow.fromarray(LABELS).save(tmp_path / "labels.png")
    labels = read_subject_labels(Subject(tmp_path / "a.tif", tmp_path / "labels.png"))
    assert_allclose(labels.grid.spacing[:2], 0.05)


IMAGEJ = {"imagej": True, "resolution": (2, 4), "metadata": {"axes": "ZYX", "unit": "micron", "spacing": 3}}
OME_SIZES = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm", "PhysicalSizeZ": 3}


@pytest.mark.parametrize(
    "options",
    [IMAGEJ, IMAGEJ | {"truncate": True}, {"ome": True, "metadata": {"axes": "ZYX", **OME_SIZES}}],
    ids=["imagej", "imagej_single_directory", "ome"],
)
def test_stack_is_a_volume_with_its_spacing(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, **options)
    write_image(read_image(path), tmp_path / "b.tif")
    assert_array_equal(tifffile.imread(tmp_path / "b.tif"), STACK)
    for image in map(read_image, (path, tmp_path / "b.tif")):
        assert_array_equal(image.data, STACK.T)
        assert_allclose(image.grid.spacing, [0.0005, 0.00025, 0.003])


def test_stack_without_a_plane_spacing_matches_itk_and_warns(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, resolution=(200, 200), resolutionunit="CENTIMETER")
    with pytest.warns(InputWarning, match="spacing of its planes"):
        assert_allclose(read_grid(path).spacing, sitk.ReadImage(path).GetSpacing())


def test_screen_resolution_that_imagej_kept_is_ignored(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, imagej=True, resolution=(72, 72), metadata={"unit": "inch"})
    assert_allclose(read_grid(path).spacing, 1)


def test_pages_that_were_appended_are_a_volume(tmp_path):
    for plane in STACK:
        tifffile.imwrite(path := tmp_path / "a.tif", plane, append=True)
    assert_array_equal(read_image(path).data, STACK.T)


def test_channels_of_a_hyperstack_are_volumes(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.stack([STACK, STACK + 1], 1), imagej=True)
    assert_array_equal(read_image(path, volume=1).data, STACK.T + 1)
    series = open_series(path)
    series.write_volumes(series.read_volumes(), tmp_path / "b.tif")
    assert_array_equal(tifffile.imread(tmp_path / "b.tif"), [STACK, STACK + 1])


def test_colour_stack_keeps_its_colours(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", [COLORS, COLORS + 1], photometric="rgb")
    series = open_series(path)
    series.write_volumes(series.read_volumes(), tmp_path / "b.tif")
    assert_array_equal(tifffile.imread(tmp_path / "b.tif"), [COLORS, COLORS + 1])


@pytest.mark.parametrize("layout", ["thumbnail_last", "thumbnail_first", "subifds"])
def test_reduced_copies_are_skipped(tmp_path, layout):
    pages = [(GREY, {"subifds": 1} if layout == "subifds" else {}), (GREY[::2, ::2], {"subfiletype": 1})]
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        for pixels, options in pages[::-1] if layout == "thumbnail_first" else pages:
            writer.write(pixels, **options)
    assert_array_equal(read_image(path).data, GREY.T)


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"compression": "lzw", "metadata": None}])
def test_truncated_stack_is_rejected_with_nothing_logged(tmp_path, caplog, options):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, **options)
    path.write_bytes(path.read_bytes()[:8000])
    with pytest.raises(InputError, match=r"corrupt|truncated"):
        read_image(path)
    assert not caplog.records


def test_changed_byte_in_png_is_detected(tmp_path):
    content = bytearray(imagecodecs.png_encode(COLORS, level=0))
    content[999] ^= 1
    (path := tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        read_image(path)


def test_valid_but_unsupported_tiff_is_not_called_corrupt(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY.astype("c8"))
    with pytest.raises(InputError, match=r"a\.tif: has complex64 samples"):
        read_image(path)


def test_pillows_size_limit_does_not_apply(tmp_path, monkeypatch):
    Pillow.fromarray(GREY).save(path := tmp_path / "a.png")
    monkeypatch.setattr(Pillow, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr("voxwarp.io.images.png_jpeg.MAX_UNVERIFIED_BYTES", 0)
    assert_array_equal(read_image(path).data, GREY.T)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_palette_image_is_resampled_as_a_label_map(tmp_path, suffix):
    source = Pillow.fromarray(LABELS)
    source.putpalette(PALETTE)
    source.save(path := tmp_path / f"a{suffix}")
    apply(path, Affine(build_affine(np.eye(3), (0.4, 0, 0))), tmp_path / f"b{suffix}", reference=path)
    with Pillow.open(tmp_path / f"b{suffix}") as moved:
        assert moved.getpalette()[:9] == PALETTE
        assert_array_equal(moved, LABELS)


def test_quantised_photograph_is_read_in_colour_on_white(tmp_path):
    source = Pillow.fromarray((COLORS // 16).astype("u1")).quantize()
    source.save(path := tmp_path / "a.png", transparency=7)
    expected = np.where(np.atleast_3d(source) == 7, 255, source.convert("RGB"))
    assert_array_equal(read_image(path).pixels.swapaxes(0, 1), expected)
    assert_array_equal(read_labels(path).data.T, source)


@pytest.mark.parametrize(("file_format", "name"), [("PNG", "a.tif"), ("TIFF", "a.jpg"), ("TIFF", "a")])
def test_signature_takes_precedence_over_the_suffix(tmp_path, file_format, name):
    Pillow.fromarray(GREY).save(tmp_path / name, file_format)
    assert_array_equal(read_image(tmp_path / name).data, GREY.T)


@pytest.mark.parametrize(("data", "cause"), [(STACK, "3-D"), (GREY - 0.5, "only integers")])
def test_png_rejects_what_it_cannot_hold(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        write_image(make_image(data, np.eye(4)), tmp_path / "a.png")
    assert not list(tmp_path.iterdir())

"""Mutated files of each format that voxwarp parses are either usable, or rejected with a one-line `InputError`.

Each target gets a few hundred seeded mutations, or as many as fit in VOXWARP_FUZZ_SECONDS of processor time.
"""

import copy
import itertools
import json
import os
import random
import re
import shutil
import struct
import time
import warnings
from contextlib import suppress

import nibabel as nib
import numpy as np
import pytest
import torch
from phantoms import make_affine, make_grid, make_head_phantom, save_image

import voxwarp
from voxwarp import Affine, InputError, InputWarning
from voxwarp.io.pair_table import read_pairs
from voxwarp.models.input_space import ModelInputSpace
from voxwarp.models.model import Model
from voxwarp.models.refinement import RefinementConfig
from voxwarp.models.schema import DomainCheck
from voxwarp.models.serialization import save_model
from voxwarp.nn import Pyramid

TOKENS = [b"", b"0", b"-1", b"2", b"nan", b"inf", b"1e30", b"1e-30", b"1e400", b"30000", b"9" * 30, b'"', b"1,5", b"\0"]
TOKENS += [b"#", b";", b"\r", b"\xff", "²".encode(), b"~nobody-here", b"x" * 300, b"=1+1", b"[", b"."]
JSON_VALUES = [None, True, 0, -1, 1, 3, 0.5, 30000, 10**30, 1e30, 1e-30, float("nan"), "", "text", [], [0], {}, [[1]]]
GRID = make_grid((14, 15, 13), 9)
HEADER_BYTES = 400


def mutate_bytes(content, rng):
    """Truncate `content`, replace a byte, insert a token, replace a line, or replace a token."""
    content = bytearray(content)
    offset = rng.randrange(len(content) + 1)
    tokens = list(re.finditer(rb"[\w.+-]+", content[:4000]))
    lines = content.splitlines(True)
    match rng.randrange(7):
        case 0:
            del content[offset:]
        case 1:
            offset %= rng.choice([HEADER_BYTES, 10**9])
            content[offset : offset + 1] = rng.randbytes(1)
        case 2:
            content[offset:offset] = rng.choice(TOKENS)
        case 3 if lines:
            index = rng.randrange(len(lines))
            content = b"".join([*lines[:index], *rng.choices(lines, k=rng.randrange(3)), *lines[index + 1 :]])
        case _ if tokens:
            content[slice(*rng.choice(tokens).span())] = rng.choice(TOKENS)
    return bytes(content)


def mutate_json(value, rng):
    """Replace or delete one element of `value`, at any depth."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(JSON_VALUES))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_json(value[key], rng)
    return value


def mutate_model_metadata(content, rng):
    header_end = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.loads(content[8:header_end])
    metadata = header["__metadata__"]
    metadata["voxwarp"] = json.dumps(mutate_json(json.loads(metadata["voxwarp"]), rng))
    encoded_header = json.dumps(header).encode()
    return struct.pack("<Q", len(encoded_header)) + encoded_header + content[header_end:]


def mutate_file(path, content, rng):
    if path.suffix == ".json" and rng.random() < 0.8:
        return json.dumps(mutate_json(json.loads(content), rng)).encode()
    if path.suffix == ".safetensors" and rng.random() < 0.8:
        return mutate_model_metadata(content, rng)
    for _ in range(rng.choice([1, 1, 2, 4])):
        content = mutate_bytes(content, rng)
    return content


# Each of the next four functions writes valid files, and returns their paths and a function that uses one of them.


def prepare_transforms(directory):
    image = save_image(make_head_phantom(GRID)[0], directory / "image.nii")
    voxwarp.register(image, image, aligned=True).save(directory / "result")
    transform = Affine(make_affine((3, 4, 5), (1, 2, 3)))
    grids = {"source": image, "reference": image}
    conventions = {
        "a.mat": "itk",
        "a.tfm": "itk",
        "a.nii": "itk",
        "a.lta": "freesurfer",
        "a.fsl": "fsl",
        "fsl.nii": "fsl",
        "a.txt": "elastix",
        "a.mgh": "freesurfer",
        "freesurfer.nii": "freesurfer",
        "spm.nii": "spm",
        "voxels.nii": "voxelmorph",
    }
    for name, convention in conventions.items():
        voxwarp.convert(transform, directory / name, convention, **grids)

    def use_file(path):
        spec = f"fsl:{path}" if path.stem == "fsl" else path
        if path.suffix == ".json":
            spec = path.parent
            voxwarp.load_result(spec).apply(image)
        options = {} if path.suffix in (".json", ".lta") else grids
        assert np.isfinite(voxwarp.apply(image, spec, force=True, **options).data).all()
        voxwarp.apply(image, spec, inverse=True, force=True, **options)

    return [*(directory / name for name in conventions), directory / "result/summary.json"], use_file


def prepare_points(directory):
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": [{"position": [1, 2, 3.5]}] * 2}
    texts = {
        "a.csv": "title\nx,y,z,name\n1,2,3.5,a\n-4,5,6,b\n",
        "b.csv": 'R;A;S\n"1,5";2;3\n4;5;6\n',
        "a.fcsv": "# CoordinateSystem = LPS\n# columns = id,x,y,z,label\n1,1.5,2,3,a\n2,4,5,6,b\n",
        "a.txt": "point\n2\n1 2 3\n4 5 6\n",
        "a.pts": "index\n2\n1 2 3\n4 5 6\n",
        "a.json": json.dumps({"markups": [markup]}),
    }
    for name, text in texts.items():
        (directory / name).write_text(text)
    vertices = nib.gifti.GiftiDataArray(np.ones((4, 3), "f4"), "pointset", encoding="ASCII")
    nib.GiftiImage(darrays=[vertices]).to_filename(directory / "a.gii")
    rotation = Affine(make_affine((3, 4, 5)))

    def use_file(path):
        points = voxwarp.apply(path, rotation, directory / f"output{path.suffix}", source=GRID, overwrite=True)
        assert np.isfinite(points).all()

    return [directory / name for name in (*texts, "a.gii")], use_file


def prepare_pair_tables(directory):
    for name in ("a", "b", "m"):
        (directory / f"{name}.nii").touch()
    (directory / "a.csv").write_text("My pairs\nfixed,moving,moving_mask\na.nii,b.nii,m.nii\n\nb.nii,a,\n")
    (directory / "b.csv").write_text('"Moving"\t"Fixed"\t"Fixed labels"\r\n"a.nii"\t"b.nii"\t"m.nii"\r\n')

    def use_file(path):
        assert read_pairs(path, keep_missing=True)
        assert all(subject.image.exists() for pair in read_pairs(path, [directory / "a.nii"]) for subject in pair)

    return [directory / "a.csv", directory / "b.csv"], use_file


def prepare_models(directory):
    torch.manual_seed(0)
    grid = make_grid((24, 28), 5)
    image = make_head_phantom(grid)[0]
    model = Model(
        Pyramid(2, (4, 4), None, 3, (4, 4), (7, 6)),
        ModelInputSpace(grid, 1, image),
        RefinementConfig(feature_weight=1.0),
        domain=DomainCheck("head", 0.1),
    )
    save_model(model, directory / "a.safetensors")

    def use_file(path):
        assert np.isfinite(voxwarp.register(image, image, model=path, preset="fast").transform.vectors).all()

    return [directory / "a.safetensors"], use_file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare_target", "min_mutation_count"),
    [(prepare_transforms, 400), (prepare_points, 800), (prepare_pair_tables, 800), (prepare_models, 150)],
)
def test_mutated_files_raise_only_one_line_input_errors(tmp_path, prepare_target, min_mutation_count):
    paths, use_file = prepare_target(tmp_path)
    original_contents = {path: path.read_bytes() for path in paths}
    for path in paths:
        use_file(path)
    deadline = time.process_time() + float(os.environ.get("VOXWARP_FUZZ_SECONDS", 0))
    seeds = itertools.takewhile(
        lambda seed: seed < min_mutation_count or time.process_time() < deadline, itertools.count()
    )
    rejection_count = 0
    for seed in seeds:
        rng = random.Random(seed)
        path = rng.choice(paths)
        path.write_bytes(mutate_file(path, original_contents[path], rng))
        try:
            with warnings.catch_warnings(action="ignore", category=InputWarning):
                use_file(path)
        except InputError as error:
            rejection_count += 1
            assert "\n" not in str(error).replace(str(path), "")
        except BaseException as error:
            with suppress(OSError):
                error.add_note(f"seed {seed}: {shutil.copy(path, tmp_path / f'failing{path.suffix}')}")
            raise
        path.write_bytes(original_contents[path])
    print(f"{seed + 1} files, {rejection_count} rejected")
    assert 0.1 * seed < rejection_count < seed


# The remaining cases are failures that only long fuzzing runs produced.


def test_gifti_with_excessive_dimensionality_is_rejected(tmp_path):
    _, use_file = prepare_points(tmp_path)
    surface = tmp_path / "a.gii"
    surface.write_text(surface.read_text().replace('Dimensionality="2"', f'Dimensionality="{10**30}"'))
    with pytest.raises(InputError, match="too many dimensions"):
        use_file(surface)


SUMMARY_CORRUPTIONS = {
    "config_without_spacing": lambda summary: summary.update(settings={"transform": "deformable"}),
    "spacing_of_another_type": lambda summary: summary.update(settings={"transform": "deformable", "spacing": {}}),
    "empty_grid_shape": lambda summary: summary["grids"]["moving"].update(shape=[]),
}


@pytest.mark.parametrize("name", SUMMARY_CORRUPTIONS)
def test_corrupt_summary_is_rejected(tmp_path, name):
    _, use_file = prepare_transforms(tmp_path)
    summary_path = tmp_path / "result/summary.json"
    summary = json.loads(summary_path.read_text())
    SUMMARY_CORRUPTIONS[name](summary)
    summary_path.write_text(json.dumps(summary))
    with pytest.raises(InputError, match="corrupt"):
        use_file(summary_path)


def test_model_whose_grid_is_not_affine_is_rejected(tmp_path):
    (model_path,), use_file = prepare_models(tmp_path)
    model_path.write_bytes(model_path.read_bytes().replace(b"[0.0, 0.0, 0.0, 1.0]", b"[0.0, 0.0, 0.0, 0.0]", 1))
    with pytest.raises(InputError, match="corrupt"):
        use_file(model_path)

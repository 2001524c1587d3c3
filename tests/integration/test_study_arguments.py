"""The entry points for studies and results reject invalid arguments in one line, before any computation."""

import json
from functools import partial

import numpy as np
import pytest
from released import restore_project

import voxwarp

ARRAY = np.ones((8, 8))
RUN_OPTIONS = [("overwrite", "False"), ("progress", True), ("threads", 1.5), ("device", 0.5)]
WORKER_OPTIONS = [("workers", "2"), ("workers", 0), ("scheduler", 8786), ("output", 3), *RUN_OPTIONS]
REGISTRATION_OPTIONS = [
    ("preset", ["fast"]),
    ("smoothness", "2"),
    ("volume", 1.5),
    ("spacing", (1, 1)),
    ("model", ARRAY),
]
INVALID_ARGUMENTS = {
    "batch": [
        *[("fixed", ARRAY), ("moving", [ARRAY]), ("moving", 3), ("pattern", ["*.nii"]), ("fixed_mask", ARRAY)],
        *[("labels", "labels"), ("labels", ("atlas_labels.nii.gz", ARRAY)), *WORKER_OPTIONS, *REGISTRATION_OPTIONS],
    ],
    "template": [
        ("images", ARRAY),
        ("rounds", 1.5),
        ("rounds", "3"),
        ("pattern", 1),
        *WORKER_OPTIONS,
        *REGISTRATION_OPTIONS,
    ],
    "segment": [
        *[("image", {}), ("image", np.ones(8)), ("atlases", [ARRAY]), ("mask", ARRAY), ("output", 3)],
        *RUN_OPTIONS,
        *REGISTRATION_OPTIONS,
    ],
    "apply_to_study": [
        *[("atlas", ARRAY), ("study", None), ("spacing", -1), ("spacing", "fine"), ("coordinates", "xyz")],
        *[("interpolation", 1), ("force", "no"), ("onward", [ARRAY]), *WORKER_OPTIONS],
    ],
    "convert": [
        *[("transforms", 3), ("output", None), ("to", ["itk"]), ("linear_only", "no"), ("inverse", "no")],
        *[("reference", {}), ("overwrite", "no")],
    ],
    "load_study": [("folder", None)],
    "load_result": [("directory", 3)],
    "Registration.save": [("directory", None), ("overwrite", "no")],
    "Registration.apply": [("image", None), ("image", np.ones(8)), ("image", ARRAY), ("interpolation", ARRAY)],
    "Registration.ants_command": [("directory", None)],
}


@pytest.fixture
def project(tmp_path):
    root = restore_project(tmp_path)
    (root / "images").symlink_to(root / "scans")
    return root


@pytest.mark.parametrize("function_name", INVALID_ARGUMENTS)
def test_invalid_arguments_are_rejected_before_any_computation(project, monkeypatch, function_name):
    monkeypatch.chdir(project)
    result = voxwarp.load_result("result_2d")
    call = {
        "batch": partial(voxwarp.batch, fixed="atlas.nii.gz", moving="scans", output="new"),
        "template": partial(voxwarp.template, images="scans", output="new"),
        "segment": partial(voxwarp.segment, image="atlas.nii.gz", atlases=".", output="new.nii"),
        "apply_to_study": partial(voxwarp.apply_to_study, atlas="atlas_labels.nii.gz", study="study", output="new"),
        "convert": partial(voxwarp.convert, transforms="result_2d", output="new.nii"),
        "load_study": voxwarp.load_study,
        "load_result": voxwarp.load_result,
        "Registration.save": partial(result.save, directory="new"),
        "Registration.apply": partial(result.apply, image="scans/s0.nii.gz"),
        "Registration.ants_command": result.ants_command,
    }[function_name]
    for target in ("voxwarp.cohort.executor.TaskExecutor.run", "voxwarp.operations.atlas_segmentation.register_inputs"):
        monkeypatch.setattr(target, lambda *_: pytest.fail("the computation started"))
    for name, value in INVALID_ARGUMENTS[function_name]:
        with pytest.raises(voxwarp.InputError, match=r"\A[^\n]+: [^\n]+\.\Z"):
            call(**{name: value})
        assert not list(project.glob("new*")), name


def test_result_with_a_nan_matrix_is_named(project):
    path = project / "result_2d/summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"linear": np.full((4, 4), np.nan).tolist()}))
    with pytest.raises(voxwarp.InputError, match=path.name):
        voxwarp.load_result(path.parent)

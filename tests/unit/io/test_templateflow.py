"""TemplateFlow specifiers, against a local cache of phantoms and a mock of the client's HTTP requests."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from numpy.testing import assert_allclose
from phantoms import make_grid, make_head_phantom, save_image

import voxwarp
from voxwarp.geometry.image import Image
from voxwarp.io.identity import DigestCache
from voxwarp.io.images.templates import is_template

SPECIFIER = "templateflow:Phantom"
FINE_GRID = make_grid((24, 28, 22), 5.0)
COARSE_GRID = make_grid((12, 14, 11), 10.0)


def make_head(grid):
    return Image(make_head_phantom(grid)[0].data + np.float32(1), grid)


@pytest.fixture(autouse=True)
def template_directory(tmp_path, monkeypatch):
    """Return the directory of a template whose res-02 is nearer to 1 mm than its res-01. The network is down."""

    def refuse_connection(url, **options):
        raise requests.ConnectionError(url)

    monkeypatch.setattr(requests, "get", refuse_connection)
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TEMPLATEFLOW_USE_DATALAD", "0")
    directory = tmp_path / "cache" / "tpl-Phantom"
    directory.mkdir(parents=True)
    resolutions = {"01": {"zooms": [10, 10, 10]}, "02": {"zooms": [5, 5, 5]}}
    (directory / "template_description.json").write_text(json.dumps({"res": resolutions}))
    head = make_head(FINE_GRID)
    images = {
        "res-01_T1w": make_head(COARSE_GRID),
        "res-02_T1w": head,
        "res-02_T2w": Image(2 * head.data, FINE_GRID),
        "res-02_desc-other_T1w": Image(3 * head.data, FINE_GRID),
        "res-02_desc-brain_mask": Image((head.data > np.median(head.data)).astype("u1"), FINE_GRID),
        "cohort-1_res-02_PD": head,
        "cohort-2_res-02_PD": Image(4 * head.data, FINE_GRID),
    }
    for name, image in images.items():
        save_image(image, directory / f"tpl-Phantom_{name}.nii.gz")
    return directory


@pytest.mark.parametrize(
    ("tail", "expected_tail", "factor", "is_masked"),
    [
        ("", ":T1w:res-2", 1, True),
        (":t2w", ":T2w:res-2", 2, True),
        (":head", ":T1w:res-2:head", 1, False),
        (":desc-other", ":T1w:res-2:desc-other", 3, True),
        (":PD:cohort-2", ":PD:cohort-2:res-2", 4, False),  # This cohort has no mask.
    ],
)
def test_specifier_selects_image_and_mask(tail, expected_tail, factor, is_masked):
    head = make_head(FINE_GRID).data
    expected = factor * head * ((head > np.median(head)) if is_masked else 1)
    for source in (Path(SPECIFIER + tail), SPECIFIER + expected_tail):
        image = voxwarp.read_image(source)
        assert image.name == SPECIFIER + expected_tail
        assert_allclose(image.data, expected, rtol=1e-6)


def test_resolution_can_be_selected():
    assert voxwarp.read_image(f"{SPECIFIER}:res-01").grid.matches(COARSE_GRID)


def test_existing_file_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert is_template(SPECIFIER)
    Path(SPECIFIER).touch()
    assert not is_template(SPECIFIER)


def test_digest_depends_on_the_selected_files():
    digests = DigestCache().get_digests([SPECIFIER + tail for tail in ("", ":T1w", ":T2w", ":head")])
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


@pytest.mark.parametrize(
    ("specifier", "message"),
    [
        ("templateflow:Fantom", "no template named 'Fantom'. Use one of Phantom"),
        ("templateflow:", "no template named ''"),
        (f"{SPECIFIER}:FLAIR", "contrast 'FLAIR'. Use one of PD, T1w, T2w, mask"),
        (f"{SPECIFIER}:PD", "matches 2 images.*PD:cohort-1:res-2, PD:cohort-2:res-2"),
        (f"{SPECIFIER}:T2w:res-7", "matches 0 images.*T2w:res-2"),
    ],
)
def test_invalid_specifier_lists_the_choices(specifier, message):
    with pytest.raises(voxwarp.InputError, match=message):
        voxwarp.read_image(specifier)


def test_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "templateflow", None)
    with pytest.raises(voxwarp.InputError, match=r"\[templateflow\]"):
        voxwarp.read_image(SPECIFIER)


def test_empty_cache_without_network_gives_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path / "empty"))
    with pytest.raises(voxwarp.InputError, match=r"2009cAsym_res-01_T1w.nii.gz is not in .* network access"):
        voxwarp.read_image("templateflow:MNI152NLin2009cAsym")
    assert capsys.readouterr().err == ""


def test_only_a_complete_download_is_cached(template_directory, monkeypatch):
    path = template_directory / "tpl-Phantom_res-02_T2w.nii.gz"
    content = path.read_bytes()
    path.write_bytes(b"")

    def serve_bytes(body):
        headers = {"content-length": len(content)}
        response = SimpleNamespace(status_code=200, headers=headers, iter_content=lambda size: [body])
        monkeypatch.setattr(requests, "get", lambda url, **options: response if url.endswith(path.name) else None)

    serve_bytes(content[:2000])
    with pytest.raises(voxwarp.InputError, match="download failed"):
        voxwarp.read_image(f"{SPECIFIER}:T2w")
    assert path.read_bytes() == b""
    serve_bytes(content)
    voxwarp.read_image(f"{SPECIFIER}:T2w")
    assert path.read_bytes() == content


def test_commands_accept_a_specifier(tmp_path, run_cli):
    result_directory = tmp_path / "result"
    run_cli("register", f"{SPECIFIER}:head", f"{SPECIFIER}:T2w:head", "--transform", "rigid", "-o", result_directory)
    inputs = json.loads((result_directory / "summary.json").read_text())["inputs"]
    assert inputs == {"fixed": f"{SPECIFIER}:T1w:res-2:head", "moving": f"{SPECIFIER}:T2w:res-2:head"}
    assert (result_directory / "moving_for_itk.nii.gz").exists()
    output = tmp_path / "applied.nii.gz"
    run_cli("apply", f"{SPECIFIER}:T2w", result_directory, "--reference", f"{SPECIFIER}:res-1", "-o", output)
    assert voxwarp.read_image(output).grid.matches(COARSE_GRID)


def test_study_workers_read_the_selected_template(tmp_path):
    moving_path = save_image(make_head(FINE_GRID), tmp_path / "subject.nii.gz")
    study = voxwarp.batch(f"{SPECIFIER}:res-01", [moving_path], tmp_path / "study", transform="rigid", workers=1)
    (row,) = study.rows
    assert str(row.inputs["fixed"]) == f"{SPECIFIER}:T1w:res-1"
    assert voxwarp.read_image(study.folder / row.output / "moved.nii.gz").grid.matches(COARSE_GRID)

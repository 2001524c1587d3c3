"""The discovery of a study's images, and the names of its pairs."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from studies import create_empty_files

from voxwarp import InputError, Study
from voxwarp.cohort.paths import build_pair_name, find_study_images, to_worker_path

T1_NAMES = ["sub-01/anat/sub-01_T1w.nii.gz", "sub-02/ses-1/anat/sub-02_ses-1_t1w.NII.GZ"]
BOLD_NAME = "sub-01/func/sub-01_bold.nii.gz"
DIFFICULT_PATHS = [
    *("/d/ann/t1.nii", "/d/bob/t1.nii", "/d/ann/t1.nii.gz", "/e/d/ann/t1.nii", "/d/ann/T1.nii", "/d/a b/-x?.nii"),
    "/" + "é" * 120 + ".nii",
]


@pytest.fixture
def bids_directory(tmp_path):
    """A BIDS tree with derivatives, hidden files, outputs of voxwarp, a label map and a symbolic link cycle."""
    create_empty_files(tmp_path, *T1_NAMES, BOLD_NAME, "sub-03/series/1.dcm", "sub-03/series/2.dcm")
    create_empty_files(tmp_path, "derivatives/x/sub-01_T1w.nii.gz", ".git/a_T1w.nii.gz")
    create_empty_files(tmp_path, "out/a_T1w.nii.gz", "old/pairs/b_T1w.nii.gz")
    create_empty_files(tmp_path, "sub-01/anat/sub-01_T1w_seg.nii.gz", "sub-01/anat/sub-01_T1w.json")
    Study(tmp_path / "old", "batch", []).save()
    (tmp_path / "sub-01/loop").symlink_to(tmp_path)
    return tmp_path


def find_images(directory, pattern):
    return find_study_images([directory], pattern, directory / "out")


@pytest.mark.parametrize(("pattern", "expected_names"), [("*_T1w.nii.gz", T1_NAMES), ("func/*", [BOLD_NAME])])
def test_pattern_selects_images(bids_directory, pattern, expected_names):
    assert find_images(bids_directory, pattern) == [bids_directory / name for name in expected_names]


def test_search_skips_outputs_and_label_maps(bids_directory):
    expected = {bids_directory / name for name in (*T1_NAMES, BOLD_NAME, "sub-03/series")}
    assert set(find_images(bids_directory, None)) == expected


def test_pattern_without_a_match_is_rejected(bids_directory):
    with pytest.raises(InputError, match="no image that matches"):
        find_images(bids_directory, "*FLAIR*")


def test_directory_of_dicom_files_without_a_suffix_is_one_image(tmp_path):
    create_empty_files(tmp_path, "c/README")
    for path in create_empty_files(tmp_path, "DICOMDIR", "a/IM0001", "b/1.3.12.77"):
        path.write_bytes(bytes(128) + b"DICM")
    assert find_images(tmp_path, None) == [tmp_path / "a", tmp_path / "b"]


def test_pair_names_are_distinct_in_any_letter_case():
    assert len({build_pair_name(Path(path)).casefold() for path in DIFFICULT_PATHS}) == len(DIFFICULT_PATHS)


@pytest.mark.parametrize("path", DIFFICULT_PATHS, ids=range(len(DIFFICULT_PATHS)))
def test_pair_name_is_a_safe_file_name(path):
    name = build_pair_name(Path(path))
    assert name.replace("_", "").replace("-", "").isalnum()
    assert len(name.encode()) < 100


@pytest.mark.parametrize(
    ("path", "prefix"), [("/d/ann/t1.nii", "d_ann_t1_"), ("/x/sub-01/anat/sub-01_T1w.nii.gz", "sub-01_T1w_")]
)
def test_pair_name_includes_only_informative_directories(path, prefix):
    assert build_pair_name(Path(path)).startswith(prefix)


def test_template_names_reach_the_workers(monkeypatch):
    files = SimpleNamespace(specifier="templateflow:Phantom:T1w")
    monkeypatch.setattr("voxwarp.io.images.templateflow.fetch_template_files", lambda specifier: files)
    assert to_worker_path("templateflow:Phantom", "fixed") == Path(files.specifier)
    assert to_worker_path("MNI152", "fixed") == Path("mni152")

"""Tables of pairs: every row and column is used, ignored safely or rejected."""

import pytest

from voxwarp import InputError
from voxwarp.io.pair_table import read_pairs


@pytest.fixture
def write_pairs(tmp_path):
    """A function that writes a pair table beside the files a.nii, #b.nii and m.nii, and returns its path."""
    (directory := tmp_path / "project").mkdir()
    for name in ("a.nii", "#b.nii", "m.nii"):
        (directory / name).touch()

    def write_table(text):
        (directory / "pairs.csv").write_text(text)
        return directory / "pairs.csv"

    return write_table


def test_file_name_may_start_with_a_hash(write_pairs):
    pairs = read_pairs(write_pairs("fixed,moving\n# a comment\n#b.nii,a.nii\na.nii,m.nii\n"))
    assert [fixed.image.name for fixed, _ in pairs] == ["#b.nii", "a.nii"]


@pytest.mark.parametrize(
    "column", ["moving_lesion_mask", "mask", "MovingMask", "mask_moving", "moving_msk", "fixed seg", "lesion", ""]
)
def test_column_that_resembles_a_known_one_is_rejected(write_pairs, column):
    with pytest.raises(InputError, match=f"{column!r} is not known"):
        read_pairs(write_pairs(f"fixed,moving,{column}\na.nii,a.nii,m.nii\n"))


def test_two_spellings_of_one_column_are_rejected(write_pairs):
    with pytest.raises(InputError, match="Keep one"):
        read_pairs(write_pairs("fixed,moving,moving_mask,moving_masks\na.nii,a.nii,m.nii,a.nii\n"))


def test_unrelated_columns_are_ignored(write_pairs):
    header = "subject,fixed,moving,moving_age,label,moving_lesion_ml,flair,moving_masks"
    ((_, moving),) = read_pairs(write_pairs(f"{header}\n7,a.nii,a.nii,71,AD,3.5,a.nii,m.nii\n"))
    assert moving.mask.name == "m.nii"


@pytest.fixture
def table_with_missing_file(write_pairs, tmp_path, monkeypatch):
    """A table that lists other.nii, which exists in the working directory but not beside the table."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.nii").touch()
    return write_pairs("fixed,moving\na.nii,other.nii\n")


def test_path_is_not_resolved_from_the_working_directory(table_with_missing_file):
    with pytest.raises(InputError, match=r"line 2: moving 'other\.nii' is not a file"):
        read_pairs(table_with_missing_file)


def test_keep_missing_returns_the_path_beside_the_table(table_with_missing_file):
    ((_, moving),) = read_pairs(table_with_missing_file, keep_missing=True)
    assert moving.image == table_with_missing_file.parent / "other.nii"


def test_directory_does_not_shadow_the_template_keyword(write_pairs):
    table = write_pairs("fixed,moving\nmni152,a.nii\n")
    (table.parent / "mni152").mkdir()
    assert str(read_pairs(table, keep_missing=True)[0][0].image) == "mni152"

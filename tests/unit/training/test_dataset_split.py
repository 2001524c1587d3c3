"""Which files become subjects, and which subjects are held out."""

import pytest

from voxwarp.io.subjects import Subject
from voxwarp.training.split import split_dataset


def create_files(directory, *names):
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    return paths


def list_subjects(images, labels=None, table=None):
    return split_dataset(images, labels, None, table, 0, 0).subjects


def test_labels_match_images_across_extensions_suffixes_and_case(tmp_path):
    images = create_files(tmp_path / "images", "a.nii.gz", "b_0000.nii.gz", "C.mgz", "d.nii", "e.nii")
    labels = create_files(tmp_path / "labels", "a_gt.nii", "b.nii.gz", "c_label.nii.gz", "d_seg.mgz")
    create_files(tmp_path / "labels", "._a.nii", "notes.txt")
    assert [subject.labels for subject in list_subjects(images, tmp_path / "labels")] == [*labels, None]


def test_labels_of_images_that_were_left_out_are_ignored(tmp_path):
    images = create_files(tmp_path / "images", "a.nii", "b.nii", "c.nii")
    labels = create_files(tmp_path / "labels", "a.nii", "b.nii", "c.nii")
    assert list_subjects(images[:2], tmp_path / "labels") == list(map(Subject, images[:2], labels[:2]))


def test_labels_may_share_the_directory_of_the_images(tmp_path):
    image, labels, unlabelled = create_files(tmp_path, "a.nii", "a_gt.nii", "b.nii")
    assert list_subjects([tmp_path], tmp_path) == [Subject(image, labels), Subject(unlabelled)]


@pytest.mark.parametrize(
    "text",
    [
        "fixed,moving\na.nii,b.nii\n",
        "\ufeffFixed; MOVING ;note\r\n\r\na.nii;b.nii;x,y\r\n;;\r\n",
        'My pairs, 2024\n\nmoving\tfixed\n"b.nii"\ta.nii',
    ],
)
def test_pair_table_is_read_in_common_spreadsheet_dialects(tmp_path, text):
    paths = create_files(tmp_path, "a.nii", "b.nii")
    (tmp_path / "pairs.csv").write_text(text, "utf-8", newline="")
    split = split_dataset([], None, None, tmp_path / "pairs.csv", 0, 0)
    assert (split.subjects, split.training_pairs) == (list(map(Subject, paths)), [(0, 1)])


@pytest.mark.parametrize("seed", range(5))
def test_connected_images_stay_on_one_side_of_the_split(tmp_path, seed):
    create_files(tmp_path, *(f"{person}{visit}.nii" for person in "abcdefgh" for visit in "123"))
    rows = [f"{person}{visit}.nii,{person}{visit + 1}.nii" for person in "abcdefgh" for visit in (1, 2)]
    (tmp_path / "pairs.csv").write_text("\n".join(["fixed,moving", *rows]))
    split = split_dataset([], None, None, tmp_path / "pairs.csv", 0.25, seed)
    training, validation = (
        {split.subjects[index].image.name[0] for pair in pairs for index in pair}
        for pairs in (split.training_pairs, split.validation_pairs)
    )
    assert (len(training), len(validation), len(training | validation)) == (6, 2, 8)


@pytest.mark.parametrize(("image_count", "expected"), [(5, 0), (6, 2), (50, 5), (200, 12)])
def test_default_split_holds_out_a_tenth_within_bounds(tmp_path, image_count, expected):
    images = create_files(tmp_path, *(f"{index}.nii" for index in range(image_count)))
    split = split_dataset(images, None, None, None, None, 0)
    assert image_count - len(split.training_indices) == expected
    assert split.has_held_out_subjects == bool(expected)

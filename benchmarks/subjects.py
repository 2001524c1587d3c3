"""Selection of subjects from the data directory, in which each data set has images/ and labels/."""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

# The (fixed, moving) pairs on which registration accuracy is reported
TEST_PAIRS = {
    "oasis3d": [("0455", "0456"), ("0456", "0457"), ("0457", "0001")],
    "lpba40": [("S01", "S02"), ("S01", "S03"), ("S01", "S04")],
    "miccai2012": [("1000", "1001"), ("1001", "1002")],
    "mindboggle_oasis20": [("01", "02"), ("02", "03")],
}
_HELD_OUT_COUNT = 20
_QUICK_TRAINING_COUNT = 2


@dataclass(frozen=True)
class Subject:
    """The paths of one image, and of its label map and its landmarks, which have the same name."""

    image: Path

    @property
    def name(self):
        return self.image.name.split(".")[0]

    @property
    def labels(self):
        return self.image.parents[1] / "labels" / self.image.name

    @property
    def landmarks(self):
        return self.image.parents[1] / "landmarks" / f"{self.name}.txt"


@dataclass(frozen=True)
class DataDirectory:
    """The data sets. If `is_quick`, every selection takes the first subjects instead, whatever their names."""

    path: Path
    is_quick: bool = False

    def list_subjects(self, dataset_name):
        """Return all subjects of a data set, sorted by file name."""
        directory = self.path / dataset_name / "images"
        subjects = [Subject(path) for path in sorted(directory.glob("[!.]*"))]
        if not subjects:
            sys.exit(f"{directory}: no images. See docs/benchmarks.md for the layout of the data directory.")
        return subjects

    def select_subjects(self, dataset_name, names, quick_count=2):
        """Return the subjects that have the given `names` or, in a quick run, the first `quick_count`."""
        subjects = self.list_subjects(dataset_name)
        if self.is_quick:
            return _take_cyclically(subjects, quick_count)
        subjects_by_name = {subject.name: subject for subject in subjects}
        if missing_names := [name for name in names if name not in subjects_by_name]:
            sys.exit(f"{self.path / dataset_name}: lacks {', '.join(missing_names)}. Add them, or pass --quick.")
        return [subjects_by_name[name] for name in names]

    def select_range(self, dataset_name, start, count, quick_count=2):
        """Return `count` subjects from the index `start` or, in a quick run, the first `quick_count`."""
        subjects = self.list_subjects(dataset_name)
        if self.is_quick:
            return _take_cyclically(subjects, quick_count)
        if len(subjects) < start + count:
            sys.exit(f"{self.path / dataset_name}: has fewer than {start + count} subjects. Add more, or pass --quick.")
        return subjects[start : start + count]

    def select_pairs(self, dataset_name, name_pairs=None):
        """Return the (fixed, moving) subjects of `name_pairs`, by default `TEST_PAIRS`. A quick run has one pair."""
        name_pairs = name_pairs or TEST_PAIRS[dataset_name]
        return [self.select_subjects(dataset_name, names) for names in name_pairs[: 1 if self.is_quick else None]]

    def split_dataset(self, dataset_name):
        """Return the training subjects of a data set, and pairs of its held-out subjects."""
        subjects = self.list_subjects(dataset_name)
        if self.is_quick:
            return subjects[2 : 2 + _QUICK_TRAINING_COUNT], [subjects[:2]]
        if dataset_name in TEST_PAIRS:
            pairs = self.select_pairs(dataset_name)
            return [subject for subject in subjects if not any(subject in pair for pair in pairs)], pairs
        return subjects[:-_HELD_OUT_COUNT], list(itertools.pairwise(subjects[-_HELD_OUT_COUNT:]))

    def get_raw_head(self, name):
        """Return the path of an image in raw_heads/, which has no subdirectories and no label maps."""
        return self.path / f"raw_heads/{name}.nii.gz"


def _take_cyclically(subjects, count):
    return list(itertools.islice(itertools.cycle(subjects), count))


def list_lpba40_names(first, last):
    """Return the names of the lpba40 subjects with the numbers `first` to `last`, inclusive."""
    return [f"S{number:02}" for number in range(first, last + 1)]

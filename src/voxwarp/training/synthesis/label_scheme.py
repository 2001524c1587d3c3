"""The labels of a dataset: their classes, their mirror images, and the distribution of their intensities."""

from typing import NamedTuple

import numpy as np

from voxwarp.kernels.backend import FloatArray
from voxwarp.training.synthesis import freesurfer

_TissueIntensities = tuple[float, float, float]  # Of CSF, grey matter and white matter


class _Contrast(NamedTuple):
    """A family of brain contrasts, whose tissue intensities are uniformly distributed between two bounds."""

    probability: float
    lower_bounds: _TissueIntensities
    upper_bounds: _TissueIntensities
    iron_weight: float = 1.0
    max_tissue_sd: float = 0.3  # Of a structure's position on the scale of `Structure.tissue`
    has_random_structures: bool = False  # Whether the intensity of a structure is independent of its tissue


_CONTRASTS = (
    _Contrast(0.5, (0.05, 0.5, 1), (0.38, 0.8, 1), iron_weight=0, max_tissue_sd=0.17),  # T1
    _Contrast(0.12, (0.9, 0.45, 0.25), (1.1, 0.62, 0.4)),  # T2
    _Contrast(0.1, (0.05, 1, 0.58), (0.4, 1, 0.88)),  # FLAIR
    _Contrast(0.05, (0.75, 1, 0.65), (1.15, 1, 0.88)),  # Proton density
    _Contrast(0.17, (0, 0.1, 0.1), (1, 1, 1)),
    _Contrast(0.06, (0, 0.1, 0.1), (1, 1, 1), has_random_structures=True),
)
_MIN_TISSUE_CONTRAST = 0.1  # Relative to the brightest tissue
_MIN_TISSUE_SD = 0.03
_MIN_STRUCTURE_INTENSITY = 0.01

# The bounds of uniform distributions
_RANDOM_INTENSITY_RANGE = (0.02, 1)
_EXTRACEREBRAL_GAIN_RANGE = (0.5, 1.6)  # Fat may be far brighter than the brain.
_BONE_GAIN_RANGE = (0, 0.25)
_CSF_TISSUE_RANGE = (-0.1, 0.6)
_IRON_RANGE = (0, 1.3)

_CANONICAL_T1 = (0.25, 0.68, 1)
_MIN_CANONICAL_INTENSITY = 0.25
_GOLDEN_RATIO_FRACTION = 0.618  # Its multiples modulo 1 are far apart for consecutive integers.


class LabelScheme:
    """The meaning of a dataset's labels. Its arrays are indexed by the label indices of `encode_labels`.

    A class is a structure that the losses use. With FreeSurfer's label values, some labels are merged into one class,
    and those outside the brain are synthesised but belong to the background. Otherwise, each label is a class.

    Attributes:
        label_values: 0, followed by the sorted label values of the dataset.
        is_brain: Whether the label values are FreeSurfer's.
        is_foreground: Whether each label remains in a skull-stripped image.
        is_hindbrain: Whether each label of a brain is in the cerebellum or the brainstem.
        class_labels: The label value of each class. Class 0 is the background.
        classes: The class of each label.
        mirrored_classes: The class of each label after a left-right reflection.
    """

    def __init__(self, label_values: list[int]) -> None:
        values = [0, *label_values]
        self.label_values = np.array(values)
        self.is_brain = freesurfer.is_freesurfer_labelling(label_values)
        self.is_hindbrain = np.isin(values, freesurfer.HINDBRAIN_LABELS)
        if self.is_brain:
            self._structures = [freesurfer.STRUCTURE_BY_LABEL.get(value) for value in values]
            self.is_foreground = np.array([structure is not None for structure in self._structures])
            label_pairs = [freesurfer.get_class_labels(value) for value in values]
        else:
            self._structures = []
            self.is_foreground = self.label_values != 0
            label_pairs = [(value, value) for value in values]
        # The background is class 0 even if there are negative labels.
        self.class_labels = [0, *sorted({label for pair in label_pairs for label in pair} - {0})]
        self.classes = np.array([self.class_labels.index(label) for label, _ in label_pairs])
        self.mirrored_classes = np.array([self.class_labels.index(label) for _, label in label_pairs])

    @property
    def class_count(self) -> int:
        """The number of classes, including the background."""
        return len(self.class_labels)

    def get_canonical_intensities(self) -> FloatArray:
        """Return a fixed intensity for each label: a skull-stripped T1 for brains, and otherwise distinct values."""
        if not self.is_brain:
            fractions = self.label_values * _GOLDEN_RATIO_FRACTION % 1
            return self.is_foreground * (_MIN_CANONICAL_INTENSITY + (1 - _MIN_CANONICAL_INTENSITY) * fractions)
        return np.array(
            [
                _interpolate_intensity(structure.tissue, _CANONICAL_T1) if structure else 0
                for structure in self._structures
            ]
        )

    def compute_tissue_contrast(self, intensities: FloatArray) -> float:
        """Return the intensity of white matter minus that of grey matter, given `intensities` for a brain's labels."""
        tissues = np.array([structure.tissue if structure else np.nan for structure in self._structures])
        white_matter = intensities[self.label_values == freesurfer.WHITE_MATTER_LABEL][0]
        grey_matter = np.median(intensities[(tissues == freesurfer.GREY_MATTER) & (intensities != 0)])
        return float(white_matter - grey_matter)

    def sample_intensities(self, rng: np.random.Generator) -> FloatArray:
        """Return a random intensity for each label. For brains, most draws resemble a common MRI contrast."""
        intensities = rng.uniform(*_RANDOM_INTENSITY_RANGE, len(self.label_values))
        if not self.is_brain:
            return intensities
        contrast = _CONTRASTS[rng.choice(len(_CONTRASTS), p=[contrast.probability for contrast in _CONTRASTS])]
        tissue_intensities = _sample_tissue_intensities(contrast, rng)
        intensities *= tissue_intensities.max() * rng.uniform(*_EXTRACEREBRAL_GAIN_RANGE)
        intensities[np.isin(self.label_values, freesurfer.AIR_LABELS)] = 0
        intensities[self.label_values == freesurfer.BONE_LABEL] *= rng.uniform(*_BONE_GAIN_RANGE)
        csf_intensity = _interpolate_intensity(rng.uniform(*_CSF_TISSUE_RANGE), tissue_intensities)
        intensities[self.label_values == freesurfer.CSF_LABEL] = csf_intensity
        intensities[self.is_foreground] = self._sample_structure_intensities(contrast, tissue_intensities, rng)
        return intensities

    def _sample_structure_intensities(
        self, contrast: _Contrast, tissue_intensities: FloatArray, rng: np.random.Generator
    ) -> list[float]:
        """Return the intensity of each foreground label. Both sides share one, and so do all cortical parcels."""
        iron_weight = rng.uniform(*_IRON_RANGE) * contrast.iron_weight
        tissue_sd = rng.uniform(_MIN_TISSUE_SD, contrast.max_tissue_sd)
        intensity_by_group: dict[tuple[int, float], float] = {}
        intensities = []
        for structure in filter(None, self._structures):
            deviation = rng.normal(0, tissue_sd) * structure.has_own_intensity
            tissue = structure.tissue + iron_weight * structure.iron + deviation
            if contrast.has_random_structures:
                intensity = rng.uniform(*_RANDOM_INTENSITY_RANGE)
            else:
                intensity = _interpolate_intensity(tissue, tissue_intensities)
            group = (structure.left if structure.has_own_intensity else 0, structure.tissue)
            intensities.append(intensity_by_group.setdefault(group, intensity))
        return intensities


def _sample_tissue_intensities(contrast: _Contrast, rng: np.random.Generator) -> FloatArray:
    """Return intensities of CSF, grey matter and white matter in which adjacent tissues are distinguishable."""
    while True:
        intensities = rng.uniform(contrast.lower_bounds, contrast.upper_bounds)
        if np.abs(np.diff(intensities)).min() > _MIN_TISSUE_CONTRAST * intensities.max():
            return intensities


def _interpolate_intensity(tissue: float, tissue_intensities: FloatArray | _TissueIntensities) -> float:
    """Return the intensity at `tissue`, on the scale of `Structure.tissue`, by piecewise linear interpolation."""
    csf, grey_matter, white_matter = tissue_intensities
    slope = white_matter - grey_matter if tissue > freesurfer.GREY_MATTER else grey_matter - csf
    return max(grey_matter + (tissue - freesurfer.GREY_MATTER) * slope, _MIN_STRUCTURE_INTENSITY)

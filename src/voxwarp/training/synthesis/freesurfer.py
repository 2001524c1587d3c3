"""The anatomy of FreeSurfer's label values, from which realistic brain contrasts are synthesised."""

from collections.abc import Collection
from typing import NamedTuple

GREY_MATTER = 1  # On the scale of `Structure.tissue`

WHITE_MATTER_LABEL = 2
CSF_LABEL = 24
BONE_LABEL = 515
AIR_LABELS = (0, 501, 517)
HINDBRAIN_LABELS = (7, 8, 15, 16, 46, 47)

_REQUIRED_LABELS = {2, 4, 10, 11, 12, 17, 41, 43, 49, 50, 51, 53}
_UNUSED_LABELS = {1, 6, 9}  # FreeSurfer never writes these, but consecutive numbering does.
_SUBCORTICAL_LABELS = range(4, 250)


class Structure(NamedTuple):
    """A brain structure, with the label values of its two sides. They are equal for a midline structure."""

    left: int
    right: int
    tissue: float  # 0 is CSF, 1 grey matter and 2 white matter.
    iron: float = 0.0  # The shift of `tissue` in contrasts other than T1, which iron darkens
    part_of: int | None = None  # The left label of the class into which it is merged. 0 is the background.

    @property
    def has_own_intensity(self) -> bool:
        """False for the parts of the cortex and of the cerebral white matter, which share their tissue's intensity."""
        return self.left in _SUBCORTICAL_LABELS


_STRUCTURES = (
    Structure(2, 41, 2),  # White matter
    Structure(3, 42, 1),  # Cortex
    Structure(4, 43, 0),  # Lateral ventricle
    Structure(5, 44, 0.3),  # Inferior horn of the lateral ventricle
    Structure(7, 46, 1.8),  # Cerebellar white matter
    Structure(8, 47, 1.05),  # Cerebellar cortex
    Structure(10, 49, 1.55),  # Thalamus
    Structure(11, 50, 1.25, 0.1),  # Caudate
    Structure(12, 51, 1.5, 0.3),  # Putamen
    Structure(13, 52, 1.85, 1),  # Pallidum
    Structure(14, 14, 0.1),  # Third ventricle
    Structure(15, 15, 0.1),  # Fourth ventricle
    Structure(16, 16, 1.6),  # Brainstem
    Structure(17, 53, 1),  # Hippocampus
    Structure(18, 54, 1.05),  # Amygdala
    Structure(26, 58, 1.15),  # Accumbens
    Structure(28, 60, 1.65, 0.3),  # Ventral diencephalon
    Structure(30, 62, 0.8),  # Vessel
    Structure(31, 63, 0.65),  # Choroid plexus
    Structure(136, 163, 0.65),  # Choroid plexus in SynthSeg's maps
    Structure(137, 164, 0.65, part_of=136),
    Structure(25, 57, 1.3, -1, part_of=2),  # Lesions in the white matter
    Structure(78, 79, 1.3, -1, part_of=2),
    Structure(77, 77, 1.3, -1),
    Structure(72, 72, 0, part_of=0),  # Fifth ventricle
    Structure(85, 85, 1.6, part_of=0),  # Optic chiasm
    *(Structure(label, label, 2) for label in range(251, 256)),  # Corpus callosum
    *(Structure(1000 + label, 2000 + label, 1) for label in range(76)),  # Parcels of cortex
)
STRUCTURE_BY_LABEL = {label: structure for structure in _STRUCTURES for label in (structure.left, structure.right)}


def is_freesurfer_labelling(label_values: Collection[int]) -> bool:
    """Return whether `label_values` are those of a FreeSurfer segmentation of a whole brain."""
    return _REQUIRED_LABELS.issubset(label_values) and _UNUSED_LABELS.isdisjoint(label_values)


def get_class_labels(label: int) -> tuple[int, int]:
    """Return the label of the class that `label` belongs to, and that of its mirror image. 0 is the background."""
    structure = STRUCTURE_BY_LABEL.get(label)
    if structure is None or structure.part_of == 0:
        return 0, 0
    merged = structure if structure.part_of is None else STRUCTURE_BY_LABEL[structure.part_of]
    return (merged.left, merged.right) if label == structure.left else (merged.right, merged.left)

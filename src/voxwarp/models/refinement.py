"""A model's settings for the optimisation that follows its network."""

import msgspec


class RefinementConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How the network's field is optimised further on the pair (eq. 1). Model files store it.

    Attributes:
        regularize_residual_only: Smooth only the change from the network's field, which keeps its detail.
        smoothness: A multiple of the optimiser's default.
        feature_weight: The weight of the network's class probabilities, beside the intensities.
        fine_tune: Trust the network's field: end with small steps of LNCC, also between thick slices.
    """

    regularize_residual_only: bool = msgspec.field(default=False, name="anchored")
    smoothness: float = msgspec.field(default=1.0, name="smoothness")
    feature_weight: float = msgspec.field(default=0.0, name="anatomy")
    fine_tune: bool = msgspec.field(default=False, name="close")

    def __post_init__(self) -> None:
        if not (0 < self.smoothness <= 100 and 0 <= self.feature_weight <= 100):
            raise ValueError("smoothness or feature_weight is out of range")

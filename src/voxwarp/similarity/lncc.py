"""Local normalised cross-correlation (LNCC; Balakrishnan et al., IEEE TMI 2019, eq. 6)."""

from dataclasses import dataclass

from voxwarp.kernels.backend import DeviceArray, LocalCCParameters, Scalar
from voxwarp.similarity.metric import MetricContext, SimilarityMetric

VARIANCE_FLOOR = 1e-5


@dataclass(frozen=True)
class LocalCrossCorrelation(SimilarityMetric):
    """The most accurate metric for monomodal pairs. It is invariant to smooth bias fields."""

    name = "cc"
    typical_gradient = 0.27
    variance_floor: float = VARIANCE_FLOOR  # A window with less variance carries no signal.

    def compute_loss_and_gradient(
        self, fixed: DeviceArray, moved: DeviceArray, gradient: DeviceArray, context: MetricContext
    ) -> Scalar:
        parameters = LocalCCParameters(radii=context.window_radii, variance_floor=self.variance_floor)
        return context.backend.local_cc(fixed, moved, None, parameters, gradient, context.scratch)


LNCC = LocalCrossCorrelation()
NOISE_TOLERANT_LNCC = LocalCrossCorrelation(1.5e-4)  # For small windows, in which noise correlates by chance

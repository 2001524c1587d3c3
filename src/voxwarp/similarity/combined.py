"""The weighted sum of LNCC, MIND-SSC and mutual information."""

from dataclasses import dataclass

from voxwarp.kernels.backend import DeviceArray, Scalar
from voxwarp.preprocessing.pyramid import PyramidLevel
from voxwarp.preprocessing.shading import remove_shading
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.metric import MetricContext, SimilarityMetric
from voxwarp.similarity.mind import MIND, align_axes, compute_descriptor
from voxwarp.similarity.mutual_information import MUTUAL_INFORMATION


@dataclass(frozen=True)
class CombinedMetric(SimilarityMetric):
    """The metric for pairs that differ in contrast, or much in anatomy. Its terms have different false optima."""

    name = "cc+mind+mi"
    typical_gradient = 1.0
    min_shrink_factor = 1.5
    # Both are relative to the distance of the descriptors.
    lncc_weight: float
    mutual_information_weight: float

    def prepare_level(
        self, fixed: PyramidLevel, moving: PyramidLevel, context: MetricContext
    ) -> tuple[PyramidLevel, PyramidLevel]:
        """Return each image with its intensity in channel 0, followed by its descriptor."""
        backend = context.backend

        def stack_channels(level: PyramidLevel) -> PyramidLevel:
            descriptor = compute_descriptor(level, backend)
            return PyramidLevel(backend.xp.concatenate([level.volume, descriptor.volume]), level.grid)

        fixed, moving = remove_shading(fixed, backend), remove_shading(moving, backend)
        return stack_channels(fixed), stack_channels(align_axes(moving, fixed, context))

    def compute_loss_and_gradient(
        self, fixed: DeviceArray, moved: DeviceArray, gradient: DeviceArray, context: MetricContext
    ) -> Scalar:
        loss = self.lncc_weight * LNCC.compute_loss_and_gradient(fixed[:1], moved[:1], gradient[:1], context)
        gradient[:1] *= self.lncc_weight
        if weight := self.mutual_information_weight:
            buffer = gradient[1:2]  # It is free until the descriptor's gradient is written.
            loss += weight * MUTUAL_INFORMATION.compute_loss_and_gradient(fixed[:1], moved[:1], buffer, context)
            buffer *= weight
            gradient[:1] += buffer
        return loss + MIND.compute_loss_and_gradient(fixed[1:], moved[1:], gradient[1:], context)


# By the number of dimensions. The windows of a slice hold few samples, so it relies more on the global term.
COMBINED_METRICS = {2: CombinedMetric(0.7, 1), 3: CombinedMetric(1.5, 0.4)}
LOCAL_COMBINED_METRIC = CombinedMetric(1.5, 0)  # For images that are still far from aligned

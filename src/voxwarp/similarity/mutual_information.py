"""Mutual information (MI) of a Parzen-smoothed joint histogram."""

from voxwarp.kernels.backend import DeviceArray, Scalar
from voxwarp.preprocessing.pyramid import PyramidLevel
from voxwarp.preprocessing.shading import remove_shading
from voxwarp.similarity.metric import MetricContext, SimilarityMetric


class MutualInformation(SimilarityMetric):
    """The metric for multimodal pairs whose shapes differ."""

    name = "mi"
    typical_gradient = 0.6

    def prepare_level(
        self, fixed: PyramidLevel, moving: PyramidLevel, context: MetricContext
    ) -> tuple[PyramidLevel, PyramidLevel]:
        # One joint histogram describes the whole image, so the deformation would follow any shading.
        return remove_shading(fixed, context.backend), remove_shading(moving, context.backend)

    def compute_loss_and_gradient(
        self, fixed: DeviceArray, moved: DeviceArray, gradient: DeviceArray, context: MetricContext
    ) -> Scalar:
        return context.backend.mutual_information(fixed, moved, None, gradient)


MUTUAL_INFORMATION = MutualInformation()

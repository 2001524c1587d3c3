"""Squared error (MSE; Balakrishnan et al., IEEE TMI 2019, eq. 5)."""

from voxwarp.kernels.backend import DeviceArray, Scalar
from voxwarp.similarity.metric import MetricContext, SimilarityMetric


class SquaredError(SimilarityMetric):
    """The metric for images or feature maps whose values are directly comparable."""

    name = "mse"
    typical_gradient = 0.005

    def compute_loss_and_gradient(
        self, fixed: DeviceArray, moved: DeviceArray, gradient: DeviceArray, context: MetricContext
    ) -> Scalar:
        return context.backend.mse(fixed, moved, None, gradient)


MSE = SquaredError()

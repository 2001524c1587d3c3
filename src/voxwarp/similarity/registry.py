"""The built-in similarity metrics, by the names that users give and results store."""

from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.mind import MIND
from voxwarp.similarity.mse import MSE
from voxwarp.similarity.mutual_information import MUTUAL_INFORMATION

METRICS: dict[str, SimilarityMetric] = {metric.name: metric for metric in (LNCC, MSE, MUTUAL_INFORMATION, MIND)}

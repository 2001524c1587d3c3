"""A fixed embedding of class probabilities in a few channels, whose cost does not grow with the number of classes."""

from functools import cache

import numpy as np

from voxwarp.kernels.backend import FloatArray
from voxwarp.networks.operations import Batch, Operations

EMBEDDING_SIZE = 12


def embed_classes(operations: Operations, probabilities: Batch, class_weights: Batch | float = 1) -> Batch:
    """Return (B, EMBEDDING_SIZE, *spatial) for (B, classes, *spatial): the weighted sum of each class's unit vector."""
    batch_size, class_count, *shape = probabilities.shape
    vectors = operations.to_constant(_build_class_vectors(class_count), probabilities).T * class_weights
    return (vectors @ probabilities.reshape(batch_size, class_count, -1)).reshape(batch_size, EMBEDDING_SIZE, *shape)


@cache
def _build_class_vectors(class_count: int) -> FloatArray:
    """Return nearly orthogonal unit vectors, by gradient descent on their pairwise similarity.

    Trained weights depend on these values, so they are derived without a random generator.
    """
    vectors = np.sin(np.arange(1.0, class_count * EMBEDDING_SIZE + 1) ** 2).reshape(class_count, -1)
    for _ in range(200):
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        similarities = vectors @ vectors.T
        np.fill_diagonal(similarities, 0)
        vectors = vectors - 0.2 * similarities**3 @ vectors
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

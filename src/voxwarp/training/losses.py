"""The loss that a training step minimises."""

import torch
from torch import Tensor

from voxwarp.kernels.reference import get_constant
from voxwarp.networks.blocks import crop_spatial_axes, space_to_depth
from voxwarp.nn.convolution import enable_mixed_precision
from voxwarp.nn.functional import label_dice
from voxwarp.nn.modules import RegistrationLoss
from voxwarp.nn.networks import TorchPredictor
from voxwarp.training.sampling import Sample

MAX_CLASS_COUNT = 256

_SEGMENTATION_WEIGHT = 2  # Relative to γ
_MAX_SUPERVISED_VOXELS = 30_000  # A larger feature map is subsampled by 2 along each axis.
_MIN_CLASS_VOXELS = 10  # It bounds the weight of a class in the cross-entropy.
# A patch contains small fragments of some structures. With equal weights, their noise would dominate the Dice loss.
_DICE_VOLUME_EXPONENT = 0.5


def compute_sample_loss(network: TorchPredictor, loss: RegistrationLoss, sample: Sample) -> Tensor:
    """Return the registration loss (eq. 10) of `sample`, plus the loss of the network's segmentation head."""
    with enable_mixed_precision(sample.inputs.device):
        outputs = network.predict_training_outputs(sample.inputs, sample.patch_centre)
    total = _compute_registration_loss(loss, sample, outputs.field)
    if not network.has_segmentation_head or not any(sample.present_labels):
        return total
    assert outputs.finest_features is not None
    segmentation_loss = _compute_segmentation_loss(network, outputs.finest_features, sample)
    return total + _SEGMENTATION_WEIGHT * loss.label_weight * segmentation_loss


def _compute_registration_loss(loss: RegistrationLoss, sample: Sample, field: Tensor) -> Tensor:
    """Return `loss`. Two synthetic images share only their anatomy, so their similarity is Dice (eq. 9) alone."""
    fixed, moving = sample.images.chunk(2)
    fixed_labels, moving_labels = sample.labels.chunk(2)
    if not sample.is_synthetic:
        return loss(fixed, moving, field, (fixed_labels, moving_labels) if all(sample.present_labels) else None)
    class_count = len(sample.present_labels[0]) + 1
    dice_loss = label_dice(fixed_labels, moving_labels, field, None, class_count, _DICE_VOLUME_EXPONENT)
    return loss.smoothness * loss.diffusion(field) + loss.label_weight * dice_loss


def _select_supervised_voxels(features: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
    """Return feature vectors and their target labels.

    A vector covers several label voxels. Without `sample.subsampling_seed`, all of them are its targets, along the
    channel axis. With it, one is, which has the same expected gradient.
    """
    strides = [size // coarse for size, coarse in zip(sample.labels.shape[2:], features.shape[2:], strict=True)]
    if sample.subsampling_seed is None:
        return features, space_to_depth(sample.labels, strides)
    feature_step = 1 if features[0, 0].numel() <= _MAX_SUPERVISED_VOXELS else 2
    feature_slices = []
    label_slices = []
    for axis, stride in enumerate(strides, 2):
        start = (sample.subsampling_seed >> 2 * axis) % (stride * feature_step)  # Two bits for each axis
        feature_slices.append(slice(start // stride, None, feature_step))
        label_slices.append(slice(start, None, stride * feature_step))
    return crop_spatial_axes(features, feature_slices), crop_spatial_axes(sample.labels, label_slices)


def _compute_segmentation_loss(network: TorchPredictor, features: Tensor, sample: Sample) -> Tensor:
    """Return the cross-entropy of the segmentation, with class weights of 1 / sqrt(voxel count)."""
    features, labels = _select_supervised_voxels(features, sample)
    log_probabilities = network.compute_class_logits(features.float()).log_softmax(1).flatten(2)
    class_count = log_probabilities.shape[1]
    targets = labels.flatten(2).long()
    targets = targets * (targets < class_count)
    voxel_counts = torch.histc(targets.float(), class_count, -0.5, class_count - 0.5)
    weights = voxel_counts.clamp(min=_MIN_CLASS_VOXELS).rsqrt()[targets]
    log_likelihoods = []
    for index, present_labels in enumerate(sample.present_labels):
        log_likelihood = log_probabilities[index].gather(0, targets[index])
        # The background of a partial label map may be any class that the map lacks.
        absent_classes = sorted(set(range(class_count)) - set(present_labels))
        if len(absent_classes) > 1:
            marginal = log_probabilities[index].index_select(0, get_constant(absent_classes, targets)).logsumexp(0)
            log_likelihood = torch.where(targets[index] == 0, marginal, log_likelihood)
        log_likelihoods.append(log_likelihood)
    return -(torch.stack(log_likelihoods) * weights).sum() / weights.sum()

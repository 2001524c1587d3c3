"""A check that training continues from the weights of a start model."""

import torch
from log_hooks import call_on_message

import voxwarp
from voxwarp.nn.networks import to_module
from voxwarp.training.checkpoint import load_checkpoint
from voxwarp.training.workspace import Workspace


def fine_tune_and_check_weights(images, output, start_from):
    """Train for one step from `start_from`, assert that the weights changed slightly, and return the model.

    The model file holds the best weights, which may be the initial ones, so this reads the checkpoint.
    """
    weights = {}

    def read_weights():
        weights.update(load_checkpoint(Workspace(output).checkpoint).network.state_dict())

    with call_on_message("Step 1:", read_weights):
        model = voxwarp.train(images, output, start_from=start_from, steps=1)
    initial_weights = to_module(voxwarp.load_model(start_from).network).named_parameters()
    changes = {name: (weights[name] - value).abs().max() for name, value in initial_weights}
    assert max(changes.values()) < 0.01
    # Biases have no weight decay, so only a gradient changes them.
    assert torch.stack([change > 0 for name, change in changes.items() if name.endswith("bias")]).float().mean() > 0.5
    return model

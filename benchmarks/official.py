"""The peer for `voxwarp.nn`: the paper's network in plain PyTorch, with the losses of the `voxelmorph` package."""

import torch
from torch import nn
from torch.nn import functional as F


def create_official_layers():
    """Return the spatial transformer, the LNCC and the diffusion regulariser of the official packages."""
    import neurite
    import voxelmorph

    return voxelmorph.nn.modules.SpatialTransformer(), neurite.nn.modules.NCC(), neurite.nn.modules.SpatialGradient()


class PaperNetwork(nn.Module):
    """VoxelMorph-2 (Balakrishnan et al., IEEE TMI 2019, fig. 3), from PyTorch's own layers."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList(nn.Conv3d(a, b, 3, 2, 1) for a, b in ((2, 16), (16, 32), (32, 32), (32, 32)))
        widths = ((32, 32), (64, 32), (64, 32), (48, 32), (32, 32), (34, 16), (16, 16))
        self.decoder = nn.ModuleList(nn.Conv3d(a, b, 3, 1, 1) for a, b in widths)
        self.flow = nn.Conv3d(16, 3, 3, 1, 1)
        nn.init.normal_(self.flow.weight, std=1e-5)
        nn.init.zeros_(self.flow.bias)

    def forward(self, fixed, moving):
        x = torch.cat([moving, fixed], 1)
        skips = []
        for layer in self.encoder:
            skips.append(x)
            x = F.leaky_relu(layer(x), 0.2)
        for layer in self.decoder:
            if layer.in_channels > x.shape[1]:
                x = torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)
            x = F.leaky_relu(layer(x), 0.2)
        return self.flow(x)


def create_official_step(fixed, moving, labels=None):
    """Return a function that takes one Adam step on the pair. The one-hot `labels` are built once, outside the step."""
    import neurite

    network = PaperNetwork().to(fixed.device)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    warp, lncc, diffusion = (layer.to(fixed.device) for layer in create_official_layers())
    if labels is not None:
        values = labels[0].unique()[1:].view(1, -1, 1, 1, 1)
        fixed_one_hot, moving_one_hot = ((label_map == values).float() for label_map in labels)
        dice = neurite.nn.modules.Dice()

    def take_step():
        field = network(fixed, moving)
        loss = diffusion(field).sum() - lncc(fixed, warp(moving, field)).sum()
        if labels is not None:
            loss = loss - 0.5 * dice(fixed_one_hot, warp(moving_one_hot, field)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return take_step

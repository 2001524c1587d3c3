"""The functions and losses of `voxwarp.nn` reject invalid arguments before a kernel runs."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from voxwarp import InputError, nn
from voxwarp.nn import functional

IMAGE = torch.rand(2, 1, 6, 7, generator=torch.Generator().manual_seed(0))
FIELD = torch.cat([IMAGE, -IMAGE], 1)
LABELS = (3 * IMAGE).floor()

# The parameter that the message must name, and the call
INVALID_CALLS = [
    ("source", lambda: nn.Warp()(IMAGE.numpy(), FIELD)),
    ("source", lambda: nn.Warp()(IMAGE[:1], FIELD)),
    ("source", lambda: nn.Warp()(IMAGE[:, :, :0], FIELD)),
    ("source", lambda: nn.Warp()(IMAGE.to(torch.complex64), FIELD)),
    ("source", lambda: nn.Warp()(IMAGE.to("meta"), FIELD)),
    ("field", lambda: nn.Warp()(IMAGE, FIELD.movedim(1, -1))),
    ("border", lambda: nn.Warp("reflect")(IMAGE, FIELD)),
    ("outer", lambda: functional.compose(IMAGE, FIELD)),
    ("velocity", lambda: nn.Integrate(0)(IMAGE)),
    ("steps", lambda: nn.Integrate(-1)(FIELD)),
    ("steps", lambda: nn.Integrate(2.5)(FIELD)),
    ("shape", lambda: functional.resize_field(FIELD, (4, 4, 4))),
    ("shape", lambda: functional.resize_field(FIELD, (0, 4))),
    ("axis", lambda: functional.central_difference(IMAGE, -1)),
    ("axis", lambda: functional.central_difference(IMAGE, 2)),
    ("moved", lambda: nn.MSE()(IMAGE, FIELD)),
    ("mask", lambda: nn.MSE()(IMAGE, IMAGE, IMAGE[:, :, :3])),
    ("mask", lambda: nn.MSE()(IMAGE[:, :, None], IMAGE[:, :, None], IMAGE)),
    ("mask", lambda: nn.LocalCC()(IMAGE, IMAGE, IMAGE.numpy())),
    ("window", lambda: nn.LocalCC(4)(IMAGE, IMAGE)),
    ("window", lambda: nn.LocalCC((3.0, 3.0))(IMAGE, IMAGE)),
    ("eps", lambda: nn.LocalCC(eps=-1)(IMAGE, IMAGE)),
    ("field", lambda: nn.Diffusion()(FIELD.movedim(1, -1))),
    ("spacing", lambda: nn.Diffusion((1, 1, 1))(FIELD)),
    ("spacing", lambda: nn.Diffusion((1, -2))(FIELD)),
    ("moved", lambda: nn.SoftDice()(IMAGE, FIELD)),
    ("mask", lambda: nn.SoftDice()(FIELD, FIELD, IMAGE[:, 0])),
    ("integers", lambda: nn.LabelDice()(IMAGE, IMAGE, FIELD)),
    ("one channel", lambda: nn.LabelDice()(LABELS[:, :, :3], LABELS, FIELD)),
    ("mask", lambda: nn.LabelDice()(LABELS, LABELS, FIELD, IMAGE[:, 0])),
    ("mask", lambda: nn.LabelDice()(LABELS[:1], LABELS[:1], FIELD[:1], IMAGE)),
    ("label_count", lambda: functional.label_dice(LABELS, LABELS, FIELD, label_count=0)),
    ("metric", lambda: nn.RegistrationLoss("ncc", 1, 1)),
    ("spacing", lambda: nn.RegistrationLoss(spacing=(1, 0))),
    ("labels", lambda: nn.RegistrationLoss()(IMAGE, IMAGE, FIELD, LABELS)),
    ("start", lambda: nn.optimize_pair(IMAGE, IMAGE, start=IMAGE)),
    ("steps", lambda: nn.optimize_pair(IMAGE, IMAGE, steps=-1)),
]


@pytest.mark.parametrize(("parameter", "call"), INVALID_CALLS, ids=[parameter for parameter, _ in INVALID_CALLS])
def test_invalid_argument_is_rejected_by_name(parameter, call):
    with pytest.raises(InputError, match=parameter):
        call()


def test_integer_field_equals_its_float_copy():
    field = (4 * FIELD).long()
    assert_allclose(functional.resize_field(field, (9, 10)), functional.resize_field(field.float(), (9, 10)))
    assert_allclose(functional.diffusion(field, (1, 1.5)), functional.diffusion(field.float(), (1, 1.5)))


def test_nan_label_is_background_when_label_count_skips_the_value_check():
    labels = LABELS.masked_fill(LABELS == 0, np.nan)
    actual = functional.label_dice(labels, labels, FIELD, label_count=3)
    assert actual == functional.label_dice(LABELS, LABELS, FIELD)

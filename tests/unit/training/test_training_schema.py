"""The stored keys of checkpoints and of a model's training record, against the files of the release."""

import msgspec
import pytest
import torch
from released import FIXTURE_DIRECTORY

from voxwarp import InputError
from voxwarp.models.serialization import read_tensors, write_tensors
from voxwarp.training.checkpoint import load_checkpoint, save_checkpoint
from voxwarp.training.config import TrainingConfig
from voxwarp.training.schema import TrainingSummary

CHECKPOINT_PATH = FIXTURE_DIRECTORY / "project/interrupted/.model.safetensors.training/checkpoint.safetensors"


def read_training_record(name):
    return read_tensors(FIXTURE_DIRECTORY / f"project/models/{name}.safetensors")[1]["training"]


def test_released_checkpoint_loads_into_typed_fields():
    state = load_checkpoint(CHECKPOINT_PATH)
    assert (state.run.step, state.run.progress_fraction, state.run.is_monomodal) == (12, 0.6, True)
    assert state.best_record.step == 6
    assert state.baseline.dice == pytest.approx(0.8495, abs=1e-4)


def test_saved_checkpoint_keeps_the_released_keys_and_values(tmp_path):
    save_checkpoint(load_checkpoint(CHECKPOINT_PATH), tmp_path / "copy.safetensors")
    actual_tensors, actual_header = read_tensors(tmp_path / "copy.safetensors")
    expected_tensors, expected_header = read_tensors(CHECKPOINT_PATH)
    torch.testing.assert_close(actual_tensors, expected_tensors, rtol=0, atol=0, equal_nan=True)
    for key in ("run", "records", "baseline"):
        assert actual_header[key] == expected_header[key]
    assert actual_header["checkpoint_version"] == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"checkpoint_version": 2, "run": None}, "Upgrade"),
        ({"run": {"labels": [], "step": "12"}}, "corrupt.*step"),
        ({"records": [{"step": 0}]}, "corrupt.*seconds"),
    ],
)
def test_newer_or_invalid_checkpoint_is_rejected(tmp_path, change, expected):
    tensors, header = read_tensors(CHECKPOINT_PATH)
    write_tensors(tmp_path / "changed.safetensors", tensors, header | change)
    with pytest.raises(InputError, match=expected):
        load_checkpoint(tmp_path / "changed.safetensors")


@pytest.mark.parametrize("name", ["pyramid", "voxelmorph", "synthesis"])
def test_released_training_record_fits_the_schema(name):
    expected = read_training_record(name)
    actual = msgspec.to_builtins(msgspec.convert(expected, TrainingSummary))
    assert actual == expected | {"format_version": 1, "finished": True, "baseline": None, "beats_baseline": True}


def test_config_keeps_the_key_order_on_which_released_fingerprints_depend():
    expected = read_training_record("pyramid")["settings"]
    assert list(msgspec.to_builtins(msgspec.convert(expected, TrainingConfig))) == list(expected)

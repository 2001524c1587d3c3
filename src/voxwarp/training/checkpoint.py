"""The state from which an interrupted run resumes, and its file."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from voxwarp.io.files import translate_parse_errors
from voxwarp.io.limits import require_known_format
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend
from voxwarp.models.model import Model
from voxwarp.models.serialization import (
    deserialize_model,
    pack_tensors,
    read_tensors,
    serialize_model,
    unpack_tensors,
    write_tensors,
)
from voxwarp.nn.networks import TorchPredictor, to_module
from voxwarp.training.optimizer import Optimizer
from voxwarp.training.schema import CHECKPOINT_VERSION, CheckpointHeader, RunState, ValidationMetrics, ValidationRecord

_OPTIMIZER_PREFIX = "optimizer."
_BEST_WEIGHTS_PREFIX = "best."


@dataclass
class TrainingState:
    """Everything that changes during a run."""

    model: Model  # With the current weights
    optimizer: Optimizer
    run: RunState
    records: list[ValidationRecord] = field(default_factory=list)
    baseline: ValidationMetrics | None = None  # Of registration without a model
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def network(self) -> TorchPredictor:
        """The network of `model`, which is a PyTorch module during training."""
        assert isinstance(self.model.network, TorchPredictor)
        return self.model.network

    @property
    def best_record(self) -> ValidationRecord:
        """The validation whose weights are `best_weights`."""
        return max(self.records, key=lambda record: record.metrics.selection_metric)


def save_checkpoint(state: TrainingState, path: Path) -> None:
    """Write `state` to `path`, as a model file with additional tensors and header keys."""
    tensors, model_header = serialize_model(state.model)
    for prefix, group in ((_OPTIMIZER_PREFIX, state.optimizer.state), (_BEST_WEIGHTS_PREFIX, state.best_weights)):
        tensors |= pack_tensors(state.network, prefix, {name: tensor.cpu().numpy() for name, tensor in group.items()})
    header = CheckpointHeader(version=CHECKPOINT_VERSION, run=state.run, records=state.records, baseline=state.baseline)
    write_tensors(path, tensors, model_header | msgspec.to_builtins(header))


def load_checkpoint(path: Path, backend: Backend = cpu) -> TrainingState:
    """Return the state that `save_checkpoint` wrote to `path`, with its tensors on the device of `backend`."""
    with translate_parse_errors(path, "a checkpoint"):
        tensors, stored_header = read_tensors(path)
        require_known_format(path, stored_header.get("checkpoint_version", 1), CHECKPOINT_VERSION)
        model = deserialize_model(tensors, stored_header, str(path))
        header = msgspec.convert(stored_header, CheckpointHeader)

    def unpack_to_device(prefix: str) -> dict[str, Tensor]:
        unpacked = unpack_tensors(model.network, prefix, tensors)
        return {name: torch.tensor(array, device=backend.device) for name, array in unpacked.items()}

    network = to_module(model.network, backend.device)
    optimizer = Optimizer(network, backend)
    optimizer.state = unpack_to_device(_OPTIMIZER_PREFIX)
    best_weights = unpack_to_device(_BEST_WEIGHTS_PREFIX)
    return TrainingState(
        replace(model, network=network), optimizer, header.run, header.records, header.baseline, best_weights
    )

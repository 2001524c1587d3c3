"""The optimiser: orthogonalised momentum (Muon; Jordan et al. 2024) for hidden layers, and Adam for the rest.

On these networks it reaches a given Dice in fewer steps than Adam alone. PyTorch's own Muon takes no
convolution weights, and computes in bfloat16, which most CPUs lack.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend
from voxwarp.kernels.reference import get_constant

LEARNING_RATES = (0.025, 5e-3)  # Of Muon and of Adam
SYNTHETIC_LEARNING_RATES = (0.02, 1.5e-3)  # The gradients of synthetic images have a higher variance.

_MOMENTUM = 0.8
_SECOND_MOMENT_RATE = 0.01
_ADAM_EPSILON = 1e-12
_WEIGHT_DECAY = 0.02
_WARM_UP_STEPS = 30
_DECAY_START = 0.4  # The fraction of the schedule after which the learning rates fall linearly to zero
_MAX_FIELD_CHANNELS = 3  # A layer with no more output channels predicts a field, and is not a hidden layer.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 4


def _orthogonalize_matrices(matrices: list[Tensor]) -> list[Tensor]:
    """Return the matrices with their singular values brought near 1, by Newton-Schulz iteration.

    The iteration runs on their small Gram matrices, zero-padded to one batch, so that its number of kernel launches
    does not grow with the number of layers.
    """
    wide_matrices = [matrix if len(matrix) <= matrix.shape[1] else matrix.T for matrix in matrices]
    size = max(map(len, wide_matrices))
    gram = wide_matrices[0].new_zeros(len(wide_matrices), size, size)
    for padded, matrix in zip(gram, wide_matrices, strict=True):
        padded[: len(matrix), : len(matrix)] = matrix @ matrix.T
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30
    gram = gram / squared_norms
    identity = torch.eye(size, device=gram.device)
    product = identity * squared_norms.rsqrt()
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        factor = torch.baddbmm(identity * constant + linear * gram, gram, gram, alpha=quadratic)
        product = factor @ product
        gram = factor @ gram @ factor
    return [
        padded[: len(matrix), : len(matrix)] @ matrix
        if len(matrix) <= matrix.shape[1]
        else matrix @ padded[: matrix.shape[1], : matrix.shape[1]].T
        for padded, matrix in zip(product, matrices, strict=True)
    ]


class Optimizer:
    """Muon and Adam for the parameters of `network`.

    Attributes:
        state: The moment estimates, under the keys `first.PARAMETER` and `second.PARAMETER`. Checkpoints store them.
    """

    def __init__(self, network: nn.Module, backend: Backend = cpu) -> None:
        self._captured_update = backend.capture_graph(self._update_parameters)
        self._parameters = dict(network.named_parameters())
        self._muon_names = [
            name
            for name, parameter in self._parameters.items()
            if parameter.ndim > 1 and len(parameter) > _MAX_FIELD_CHANNELS
        ]
        self._adam_names = [name for name in self._parameters if name not in self._muon_names]
        self.state = {f"first.{name}": torch.zeros_like(parameter) for name, parameter in self._parameters.items()}
        self.state |= {f"second.{name}": torch.zeros_like(self._parameters[name]) for name in self._adam_names}

    def compute_gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of `loss` by all parameters, as one flat tensor."""
        gradients = torch.autograd.grad(loss, list(self._parameters.values()), materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def step(
        self,
        gradient: Tensor,
        step: int,
        schedule_fraction: float,
        learning_rates: tuple[float, float] = LEARNING_RATES,
    ) -> None:
        """Update the parameters with the result of `compute_gradient`.

        `step` counts from 1 and sets the warm-up. `schedule_fraction`, from 0 to 1, sets the decay.
        """
        scale = min(step / _WARM_UP_STEPS, 1) * min((1 - schedule_fraction) / (1 - _DECAY_START), 1)
        muon_rate, adam_rate = (scale * rate for rate in learning_rates)
        # These change in every step, so a captured graph must receive them as a tensor.
        factors = [muon_rate, adam_rate / (1 - _MOMENTUM**step), 1 - (1 - _SECOND_MOMENT_RATE) ** step]
        self._captured_update(gradient, get_constant(factors, gradient))

    @torch.no_grad()
    def _update_parameters(self, gradient: Tensor, factors: Tensor) -> None:
        muon_rate, adam_rate, bias_correction = factors
        # The gradient is normalised, so that one outlier pair cannot dominate the momentum.
        direction = gradient / (gradient.norm() + 1e-20)
        parts = direction.split([parameter.numel() for parameter in self._parameters.values()])
        gradients = {
            name: part.view_as(parameter)
            for (name, parameter), part in zip(self._parameters.items(), parts, strict=True)
        }
        torch._foreach_lerp_(self._get_moments("first", gradients), list(gradients.values()), 1 - _MOMENTUM)
        self._apply_muon({name: gradients[name] for name in self._muon_names}, muon_rate)
        self._apply_adam({name: gradients[name] for name in self._adam_names}, adam_rate, bias_correction)

    def _get_moments(self, order: str, names: Iterable[str]) -> list[Tensor]:
        return [self.state[f"{order}.{name}"] for name in names]

    def _apply_muon(self, gradients: dict[str, Tensor], learning_rate: Tensor) -> None:
        parameters: list[Tensor] = [self._parameters[name] for name in gradients]
        nesterov = torch._foreach_lerp(list(gradients.values()), self._get_moments("first", gradients), _MOMENTUM)
        directions = _orthogonalize_matrices([update.flatten(1) for update in nesterov])
        updates = [direction.view_as(parameter) for direction, parameter in zip(directions, parameters, strict=True)]
        torch._foreach_add_(updates, parameters, alpha=_WEIGHT_DECAY)
        torch._foreach_mul_(updates, learning_rate)
        torch._foreach_sub_(parameters, updates)

    def _apply_adam(self, gradients: dict[str, Tensor], learning_rate: Tensor, bias_correction: Tensor) -> None:
        second_moments = self._get_moments("second", gradients)
        torch._foreach_lerp_(second_moments, torch._foreach_pow(list(gradients.values()), 2), _SECOND_MOMENT_RATE)
        denominators = torch._foreach_sqrt(torch._foreach_div(second_moments, bias_correction))
        torch._foreach_add_(denominators, _ADAM_EPSILON)
        numerators = torch._foreach_mul(self._get_moments("first", gradients), learning_rate)
        torch._foreach_addcdiv_([self._parameters[name] for name in gradients], numerators, denominators, -1)

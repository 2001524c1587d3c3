"""The stage in which hypotheses about the deformation compete on coarse levels, and the winner runs to the end."""

from dataclasses import dataclass, replace

from voxwarp.geometry.transform import AffineAndField
from voxwarp.optimization.affine_initialization import AffineAlignment
from voxwarp.optimization.criterion import Competition
from voxwarp.optimization.schedule import SMALL_IMAGE_VOXELS, LevelSchedule, Preset, count_voxels
from voxwarp.registration.hypotheses import Hypothesis
from voxwarp.registration.stages import DeformableFit, PipelineState, Stage
from voxwarp.runtime.progress import AdvanceCallback, ignore_event
from voxwarp.similarity.combined import CombinedMetric

_PROBE_SHRINK_FACTOR = 4
_MIN_PROBE_VOXELS = 5000  # A smaller image competes one level finer.
_MIN_SIMILARITY_FOR_FINEST_LEVEL = 0.5  # Images that share less of their coarse detail share none of the finest.


@dataclass(frozen=True)
class DeformationCompetition(Stage):
    """Fits each hypothesis down to a coarse level, and continues the one with the highest score.

    Attributes:
        smoothness: Multiplies that of the winner. It does not enter the competition, which would undo it.
    """

    progress_weight = 1
    hypotheses: tuple[Hypothesis, ...]
    preset: Preset
    smoothness: float = 1

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        spacing = state.compute_working_spacing(self.preset)
        bounds = state.fixed.foreground_bounds
        is_small = count_voxels(bounds, _PROBE_SHRINK_FACTOR * spacing) < _MIN_PROBE_VOXELS
        shrink_factor = _PROBE_SHRINK_FACTOR / 2 if is_small else _PROBE_SHRINK_FACTOR
        alignment = AffineAlignment(state.fixed, state.moving, state.transform.linear)
        competition = Competition("deformation", alignment, shrink_factor * spacing)
        for hypothesis in self.hypotheses:
            if not competition.transforms or _is_worth_trying(hypothesis, competition):
                competition.add_candidate(
                    hypothesis.name, _run_probe(hypothesis, state, shrink_factor), hypothesis.prior
                )
        fit = next(hypothesis.fit for hypothesis in self.hypotheses if hypothesis.name == competition.leader.name)
        transform = competition.transforms[competition.leader.name]
        state = replace(state, hypotheses=state.hypotheses + competition.list_scores())
        if not isinstance(fit, DeformableFit):
            return replace(state, transform=transform)
        schedule = replace(fit, smoothness=self.smoothness * fit.smoothness).build_schedule(state)
        if self.smoothness == 1:
            state, (_, schedule) = replace(state, transform=transform), _split_schedule(schedule, shrink_factor)
        is_large = self.preset != "best" and count_voxels(bounds, spacing) > SMALL_IMAGE_VOXELS
        if (
            is_large
            and isinstance(fit.metric, CombinedMetric)
            and competition.leader.similarity < _MIN_SIMILARITY_FOR_FINEST_LEVEL
        ):
            schedule = schedule[:-1]
        return replace(state, transform=fit.optimize_transform(state, schedule, advance))


def _is_worth_trying(hypothesis: Hypothesis, competition: Competition) -> bool:
    leader = competition.leader
    return hypothesis.required_leader in (None, leader.name) and leader.similarity >= hypothesis.min_similarity


def _run_probe(hypothesis: Hypothesis, state: PipelineState, shrink_factor: float) -> AffineAndField:
    if not isinstance(hypothesis.fit, DeformableFit):
        return hypothesis.fit.run(state, ignore_event).transform
    coarser_levels, _ = _split_schedule(hypothesis.fit.build_schedule(state), shrink_factor)
    return hypothesis.fit.optimize_transform(state, coarser_levels, ignore_event)


def _split_schedule(
    schedule: list[LevelSchedule], shrink_factor: float
) -> tuple[list[LevelSchedule], list[LevelSchedule]]:
    """Return the levels down to `shrink_factor`, and the finer ones."""
    count = sum(level.shrink_factor >= shrink_factor for level in schedule)
    return schedule[:count], schedule[count:]

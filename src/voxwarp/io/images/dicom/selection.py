"""Grouping of DICOM frames into stacks of parallel slices, and selection of the stack to read."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from voxwarp.errors import InputError, warn
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.io.images.dicom.frames import Frame, FrameFormat

logger = logging.getLogger(__name__)

# Frames whose direction cosines differ by less belong to one stack, which is rejected unless they fit one grid.
_MAX_DIRECTION_DIFFERENCE = 0.2
_MAX_LISTED_STACKS = 20


@dataclass(eq=False)
class _Stack:
    """The frames of a series that have one size and about one orientation. Most series are a single stack."""

    format: FrameFormat  # Of the first frame
    frames: list[Frame] = field(default_factory=list)
    label: str = ""  # The series number, with a suffix such as .2 if several stacks have that number

    @property
    def number(self) -> int:
        return int(self.frames[0].attributes.get_number("SeriesNumber"))

    @property
    def description(self) -> str:
        attributes = self.frames[0].attributes
        return attributes.decode_text("SeriesDescription") or attributes.decode_text("ProtocolName")

    @property
    def priority(self) -> tuple[bool, bool]:
        """Localisers, and images without a position such as dose reports, are read only if there is nothing else."""
        return self.format.has_orientation, "LOCALIZER" not in self.format.image_types

    def __str__(self) -> str:
        row_count, column_count = self.format.pixel_format.shape
        return f"{self.label} {self.description!r} ({len(self.frames)} images of {column_count}×{row_count})"


def select_frames(frames: list[Frame], path: Path, options: ReadOptions) -> list[Frame]:
    """Return the frames of the stack that `options.series` names, or of the only one, or raise `InputError`."""
    stacks = _group_frames(frames)
    candidates = _keep_highest_priority(stacks)
    if options.series is not None:
        if matches := _find_matches(stacks, options.series):
            stacks = matches
            candidates = _keep_highest_priority(matches)
        elif len(candidates) > 1 or options.requires_series:
            raise InputError(f"{path}: has no DICOM series {options.series!r}. Give one of: {_format_list(stacks)}.")
        else:  # The option may be meant for another input.
            warn(f"{path}: has no DICOM series {options.series!r}. Using its only series, {candidates[0]}.")
    if len(candidates) > 1:
        raise InputError(
            f"{path}: holds {len(candidates)} DICOM series: {_format_list(candidates)}. "
            f"Select one by its number with `series`, or as {path.name}#{candidates[0].label}."
        )
    if skipped := [stack for stack in stacks if stack not in candidates]:
        logger.info("%s: skipped localisers and images without a position: %s.", path, _format_list(skipped))
    return candidates[0].frames


def _group_frames(frames: list[Frame]) -> list[_Stack]:
    """Return the labelled stacks of `frames`, in the order of their series numbers."""
    stacks_by_key: dict[tuple[object, ...], list[_Stack]] = {}
    stack_by_format: dict[FrameFormat, _Stack] = {}
    for frame in frames:
        if frame.format not in stack_by_format:
            stack_by_format[frame.format] = _find_or_add_stack(stacks_by_key, frame.format)
        stack_by_format[frame.format].frames.append(frame)
    stacks = sorted(
        (stack for similar_stacks in stacks_by_key.values() for stack in similar_stacks),
        key=lambda stack: (stack.number, stack.format.series_uid, stack.format.directions.round(1).tolist()),
    )
    total_counts = Counter(stack.number for stack in stacks)
    counts: Counter[int] = Counter()
    for stack in stacks:
        counts[stack.number] += 1
        stack.label = f"{stack.number}.{counts[stack.number]}" if total_counts[stack.number] > 1 else str(stack.number)
    return stacks


def _find_or_add_stack(stacks_by_key: dict[tuple[object, ...], list[_Stack]], frame_format: FrameFormat) -> _Stack:
    new_stack = _Stack(frame_format)
    pixel_format = frame_format.pixel_format
    key = (frame_format.series_uid, pixel_format.shape, pixel_format.is_color, new_stack.priority)
    stacks = stacks_by_key.setdefault(key, [])
    for stack in stacks:
        if np.abs(stack.format.directions - frame_format.directions).max() < _MAX_DIRECTION_DIFFERENCE:
            return stack
    stacks.append(new_stack)
    return new_stack


def _keep_highest_priority(stacks: list[_Stack]) -> list[_Stack]:
    priority = max(stack.priority for stack in stacks)
    return [stack for stack in stacks if stack.priority == priority]


def _find_matches(stacks: list[_Stack], selector: str) -> list[_Stack]:
    """Return the stacks with the label, number, UID or description `selector`, or else with it in their description."""
    text = selector.casefold()
    if text.isdecimal():
        return [stack for stack in stacks if stack.number == int(text)]
    matches = [
        stack for stack in stacks if text in (stack.label, stack.format.series_uid, stack.description.casefold())
    ]
    return matches or [stack for stack in stacks if text in stack.description.casefold()]


def _format_list(stacks: list[_Stack]) -> str:
    return "; ".join(map(str, stacks[:_MAX_LISTED_STACKS])) + "; ..." * (len(stacks) > _MAX_LISTED_STACKS)

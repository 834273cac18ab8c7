"""Plays a schedule with given task times, for its length, its bubble and its memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlopass.ir import HloError
from hlopass.pipeline.schedules import Schedule, Task

PerStage = float | Sequence[float]


class Span(NamedTuple):
    """When and where a task runs."""

    task: Task
    mesh: int
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """A simulated step. `peak_memory` is, for each mesh, the most activations that it holds at once."""

    spans: tuple[Span, ...]
    peak_memory: tuple[float, ...]

    @property
    def makespan(self) -> float:
        """The time of the whole step."""
        return max(span.end for span in self.spans)

    @property
    def bubble(self) -> float:
        """The fraction of the meshes' time in which they are idle."""
        total = self.makespan * len(self.peak_memory)
        return 1 - sum(span.end - span.start for span in self.spans) / total if total else 0.0


def simulate(
    schedule: Schedule,
    forward: PerStage = 1.0,
    backward: PerStage = 2.0,
    transfer: float = 0.0,
    activations: PerStage = 1.0,
) -> Timeline:
    """Starts each task as soon as its mesh is free and its input has come.

    `forward` and `backward` are the times of a task, and `transfer` is the delay between two meshes.
    `activations` is the memory that a microbatch holds in a stage from its forward to the end of its backward.
    """
    homes, trains = schedule.meshes, schedule.has_backward
    times = _per_stage("forward", forward, len(homes)), _per_stage("backward", backward, len(homes))
    sizes = _per_stage("activations", activations, len(homes))
    _per_stage("transfer", transfer, 1)
    free, held, peaks = ([0.0] * len(schedule.tasks) for _ in range(3))
    spans: dict[Task, Span] = {}
    for mesh, task, needed in schedule.order():
        arrival = 0.0 if needed is None else spans[needed].end + transfer * (spans[needed].mesh != mesh)
        start = max(free[mesh], arrival)
        free[mesh] = start + times[task.backward][task.stage]
        spans[task] = Span(task, mesh, start, free[mesh])
        if not task.backward:
            held[mesh] += sizes[task.stage]
            peaks[mesh] = max(peaks[mesh], held[mesh])
        if task.backward or not trains:
            held[mesh] -= sizes[task.stage]
    return Timeline(tuple(sorted(spans.values(), key=lambda span: span.start)), tuple(peaks))


def _per_stage(name: str, given: PerStage, stages: int) -> Sequence[float]:
    values = list(given) if hasattr(given, "__iter__") else [given] * stages
    if len(values) != stages:
        raise HloError(f"{name} has {len(values)} entries, but the schedule has {stages} stages")
    if not all(value >= 0 for value in values):
        raise HloError(f"{name} must not be negative, but is {given}")
    return values

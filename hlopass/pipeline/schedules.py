"""Schedules as data: what each mesh runs, in order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlopass.ir import HloError


class Task(NamedTuple):
    """The forward or the backward pass of one microbatch through one stage."""

    stage: int
    microbatch: int
    backward: bool = False

    def __str__(self) -> str:
        return f"{'backward' if self.backward else 'forward'} of stage {self.stage} for microbatch {self.microbatch}"


@dataclass(frozen=True)
class Schedule:
    """For each mesh, its tasks in order. Raises `HloError` unless each task runs once and none waits for ever."""

    tasks: Sequence[Sequence[Task]]
    name: str = "custom"

    def __post_init__(self) -> None:
        object.__setattr__(self, "tasks", tuple(tuple(Task(*task) for task in row) for row in self.tasks))
        self._check_complete()
        self.order()

    @staticmethod
    def named(name: str, meshes: int, microbatches: int, stages_per_mesh: int = 1) -> Schedule:
        """One of "gpipe", "1f1b", "interleaved" and "inference". Stage `s` runs on mesh `s % meshes`."""
        if name not in _ROWS:
            raise HloError(f"there is no schedule {name!r}; there are {', '.join(_ROWS)}")
        if min(meshes, microbatches, stages_per_mesh) < 1:
            raise HloError("a schedule needs at least one mesh, one microbatch and one stage a mesh")
        if stages_per_mesh > 1 and name == "1f1b":
            raise HloError("the schedule '1f1b' has one stage a mesh; use 'interleaved' for more")
        if stages_per_mesh > 1 and name == "interleaved" and microbatches % meshes:
            raise HloError(f"the schedule 'interleaved' needs a multiple of {meshes} microbatches, not {microbatches}")
        rows = []
        for mesh in range(meshes):
            stages = range(mesh, meshes * stages_per_mesh, meshes)
            forward = list(_in_rounds(stages, meshes, microbatches, backward=False))
            backward = list(_in_rounds(stages[::-1], meshes, microbatches, backward=True))
            rows.append(_ROWS[name](forward, backward, _warm_up(mesh, meshes, stages_per_mesh)))
        return Schedule(rows, name)

    @property
    def microbatches(self) -> int:
        """The number of microbatches."""
        return 1 + max(task.microbatch for row in self.tasks for task in row)

    @property
    def has_backward(self) -> bool:
        """Whether this trains."""
        return any(task.backward for row in self.tasks for task in row)

    @property
    def meshes(self) -> list[int]:
        """The mesh of each stage."""
        homes = {task.stage: mesh for mesh, row in enumerate(self.tasks) for task in row}
        return [homes[stage] for stage in sorted(homes)]

    def order(self) -> list[tuple[int, Task, Task | None]]:
        """Each task, with its mesh and the task whose result it needs, in an order in which they can run."""
        last, positions = len(self.meshes) - 1, [0] * len(self.tasks)
        done: dict[Task, tuple[int, Task, Task | None]] = {}
        for count in itertools.repeat(sum(map(len, self.tasks))):
            before, waits = len(done), []
            for mesh, row in enumerate(self.tasks):
                while positions[mesh] < len(row):
                    task = row[positions[mesh]]
                    needed = _predecessor(task, last)
                    if needed is not None and needed not in done:
                        waits.append(f"mesh {mesh} cannot start the {task} before the {needed}")
                        break
                    done[task] = mesh, task, needed
                    positions[mesh] += 1
            if len(done) == count:
                break
            if len(done) == before:
                raise HloError(f"the schedule {self.name!r} deadlocks: {'; '.join(waits)}")
        return list(done.values())

    def _check_complete(self) -> None:
        label = f"the schedule {self.name!r}"
        if not self.tasks or not all(self.tasks):
            raise HloError(f"{label} needs at least one mesh, and a task for each")
        homes: dict[int, int] = {}
        seen: set[Task] = set()
        for mesh, row in enumerate(self.tasks):
            for task in row:
                if min(task.stage, task.microbatch) < 0:
                    raise HloError(f"{label} has the {task}; stages and microbatches count from 0")
                if task in seen:
                    raise HloError(f"{label} runs the {task} twice")
                if (home := homes.setdefault(task.stage, mesh)) != mesh:
                    raise HloError(f"{label} runs stage {task.stage} on both mesh {home} and mesh {mesh}")
                seen.add(task)
        passes, microbatches = (False, True)[: 1 + self.has_backward], range(self.microbatches)
        wanted = (Task(s, m, backward) for s in range(max(homes) + 1) for m in microbatches for backward in passes)
        if missing := next((task for task in wanted if task not in seen), None):
            raise HloError(f"{label} never runs the {missing}")


def _predecessor(task: Task, last_stage: int) -> Task | None:
    if not task.backward:
        return task._replace(stage=task.stage - 1) if task.stage else None
    return task._replace(backward=False) if task.stage == last_stage else task._replace(stage=task.stage + 1)


def _in_rounds(stages: Sequence[int], meshes: int, microbatches: int, backward: bool) -> Iterator[Task]:
    """A mesh takes as many microbatches as there are meshes through one of its stages, and then through the next."""
    for first in range(0, microbatches, meshes):
        for stage in stages:
            yield from (Task(stage, number, backward) for number in range(first, min(first + meshes, microbatches)))


def _warm_up(mesh: int, meshes: int, stages_per_mesh: int) -> int:
    """How many forward tasks a mesh runs before it starts to alternate."""
    later = meshes - 1 - mesh
    return later if stages_per_mesh == 1 else 2 * later + (stages_per_mesh - 1) * meshes


def _alternating(forward: list[Task], backward: list[Task], warm_up: int) -> list[Task]:
    steady = [task for pair in zip(forward[warm_up:], backward, strict=False) for task in pair]
    return forward[:warm_up] + steady + backward[len(steady) // 2 :]


_ROWS: dict[str, Callable[[list[Task], list[Task], int], list[Task]]] = {
    "gpipe": lambda forward, backward, _: forward + backward,
    "1f1b": _alternating,
    "interleaved": _alternating,
    "inference": lambda forward, backward, _: forward,
}

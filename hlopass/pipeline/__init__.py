"""Pipelines: the graph of stages, schedules and their simulator, cross-mesh transfers, and the executor."""

from hlopass.pipeline.directory import read_stages, write_stages
from hlopass.pipeline.graph import Stage, StageGraph, Value
from hlopass.pipeline.schedules import Schedule, Task
from hlopass.pipeline.simulator import Timeline, simulate
from hlopass.pipeline.summary import overview

__all__ = [
    "Schedule",
    "Stage",
    "StageGraph",
    "Task",
    "Timeline",
    "Value",
    "overview",
    "read_stages",
    "simulate",
    "write_stages",
]

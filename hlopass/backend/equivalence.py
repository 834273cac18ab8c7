"""Checks that two modules compute the same values, by running both."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hlopass.backend.inputs import Style, draw, index_extents, is_inexact, nudge
from hlopass.backend.ports import Port, at_origin
from hlopass.backend.simulation import Simulation
from hlopass.backend.tolerance import finite, mismatches, rounding_step
from hlopass.ir import HloError, HloWarning, Module
from hlopass.ir.loops import trip_count

MAX_CHECK_BYTES = 8 << 30

_MIN_TRIPS = 1000  # what a loop whose trip count depends on the inputs may run
_NUDGED_RUNS = 3
_FEW_INDICES = 8  # an integer input this small needs several draws to reach each tile
_REPEATS = 4
_STATEFUL = ("rng", "rng-get-and-update-state")


class NotEquivalentError(HloError):
    """Two modules ran, and gave different results; or they do not take and return the same arrays."""


def check_equivalent(original: Module, transformed: Module, seed: int = 0, *, max_bytes: int = MAX_CHECK_BYTES) -> None:
    """Raises `NotEquivalentError` unless `transformed` computes what `original` does, on seeded random inputs.

    The original runs whole on one device, or as stock XLA partitions it if it has manual regions. A
    partitioned module runs on simulated devices, with poison in the padding of uneven tiles, and every
    device's tile of every output is compared. Raises `HloError` if either module cannot be run, or
    if that would take over `max_bytes`.
    """
    reference = Simulation(original)
    candidate = _with_same_interface(reference, transformed)
    _compile(reference, candidate, max_bytes)
    rng, extents = np.random.default_rng(seed), index_extents(original)
    styles, saw_finite = list(_styles(reference, candidate)), False
    for turn, style in enumerate(styles):
        inputs = draw(reference.interface[0], style, extents, rng)
        expected = _Expected(reference, inputs, turn, rng)
        for number, tiles in enumerate(candidate.run(inputs, turn)):
            if difference := expected.difference(number, candidate.outputs[number], tiles):
                raise NotEquivalentError(f"{difference} (seed {seed}, {style.value})")
        masks = [finite(tile) for tiles in expected.tiles for tile in tiles if tile.size]
        saw_finite |= not masks or any(mask.any() for mask in masks)
        if Style.TAME not in styles and not all(mask.all() for mask in masks):
            styles.append(Style.TAME)
    if not saw_finite:
        warnings.warn(f"no output of {original.name} was ever finite, so the check shows little", HloWarning, 2)


def _with_same_interface(reference: Simulation, transformed: Module) -> Simulation:
    candidate = Simulation(transformed, reference.interface)
    for before, after in ((reference.inputs, candidate.inputs), (reference.outputs, candidate.outputs)):
        if len(before) != len(after):
            raise NotEquivalentError(f"the original has {len(before)} arrays where the other module has {len(after)}")
        for old, new in zip(before, after, strict=True):
            if old.whole is not new.whole:
                raise NotEquivalentError(f"{old.label} was {old.whole} and is now {new.whole}")
            if fault := new.fault:
                raise NotEquivalentError(fault)
    if reference.replicas != candidate.replicas:
        raise NotEquivalentError(f"the original has {reference.replicas} replicas, the other {candidate.replicas}")
    return candidate


def _compile(reference: Simulation, candidate: Simulation, max_bytes: int) -> None:
    def afford(needed: int) -> None:
        if needed > max_bytes:
            raise HloError(f"the check would allocate {needed:,} bytes, and its limit is {max_bytes:,}")

    interfaces, largest, max_trips = 0, 0, _MIN_TRIPS
    for simulation in (reference, candidate):
        # Each array exists whole on the host, and in tiles on the devices.
        interfaces += sum(p.whole.bytes + p.tile.bytes * simulation.device_count for p in simulation.inputs)
        interfaces += sum(p.whole.bytes + p.tile.bytes * simulation.device_count for p in simulation.outputs)
        for instruction in simulation.module.instructions():
            largest = max(largest, instruction.shape.bytes * simulation.device_count)
            if instruction.opcode == "while":
                max_trips = max(max_trips, trip_count(instruction) or 0)
            elif instruction.opcode in _STATEFUL:
                raise HloError("it draws other numbers in each run, so no two runs can be compared", instruction)
    afford(max(interfaces, largest))
    afford(interfaces + max(reference.compile(max_trips), candidate.compile(max_trips)))


def _styles(reference: Simulation, candidate: Simulation) -> Iterator[Style]:
    yield Style.PLAIN
    discrete = [port.whole for port in reference.inputs if not is_inexact(port.dtype)]
    is_small = sum(port.whole.bytes for port in reference.inputs) < 1 << 16
    if discrete:
        yield Style.WILD
    if is_small and any(shape.size < _FEW_INDICES for shape in discrete):
        yield from (Style.PLAIN, Style.WILD) * _REPEATS
    elif any(port.padded_dims != port.whole.dims for port in candidate.inputs):
        yield from (Style.PLAIN, Style.PLAIN)  # each kind of poison gets its turn


class _Expected:
    """The reference's outputs for some inputs; and, once a difference needs explaining, for inputs next to them."""

    def __init__(self, reference: Simulation, inputs: Sequence[Any], turn: int, rng: np.random.Generator) -> None:
        self.tiles = reference.run(inputs, turn)
        self._reference, self._inputs, self._rng = reference, inputs, rng
        self._nudged: list[list[list[Any]]] = []

    def difference(self, number: int, port: Port, tiles: Sequence[Any]) -> str | None:
        """Where the tiles of one output differ by more than rounding can explain, in words."""
        if self._first_difference(number, port, tiles) is None:
            return None
        if not self._nudged:
            step = rounding_step(self._reference.module)
            for _ in range(_NUDGED_RUNS):
                self._nudged.append(self._reference.run([nudge(array, step, self._rng) for array in self._inputs]))
        return self._first_difference(number, port, tiles)

    def _first_difference(self, number: int, port: Port, tiles: Sequence[Any]) -> str | None:
        source = self._reference.outputs[number]
        # Where a per-device original does not say how an output is tiled, each device has a value of its own.
        by_device = source.sharding is None and source.partitions == port.partitions > 1
        runs = [run[number] for run in (self.tiles, *self._nudged)]
        for first in range(0, len(tiles), port.partitions):
            start = first // port.partitions * source.partitions
            joined = [source.join(run[start:]) for run in runs]
            for partition, region in port.regions.items():
                device = first + partition
                wanted, *nearby = [run[device] for run in runs] if by_device else joined
                actual = np.asarray(tiles[device][at_origin(region)])
                wrong = mismatches(actual, wanted, region, nearby)
                if wrong.any():
                    local = tuple(np.argwhere(wrong)[0])
                    index = [int(span.start + offset) for span, offset in zip(region, local, strict=True)]
                    return (
                        f"{source.label}, {source.whole}, differs on device {device} in {wrong.sum()} of "
                        f"{wrong.size} elements; at {index} it is {actual[local]}, not {wanted[tuple(index)]}"
                    )
        return None

"""Checks a module's header against its entry computation."""

from __future__ import annotations

from hlopass.ir import limits
from hlopass.ir.errors import HloError
from hlopass.ir.module import Module
from hlopass.ir.shape import Shape


def check_header(module: Module) -> None:
    """Requires sane counts, and flags, aliases and donors that name inputs and outputs that exist."""
    for name, count in (("num_partitions", module.num_partitions), ("replica_count", module.replica_count)):
        if not 1 <= count <= limits.MAX_DEVICES:
            raise HloError(f"{name} is {count}, but should be from 1 to the limit of {limits.MAX_DEVICES}")
    inputs, output = Shape.tuple_of([parameter.shape for parameter in module.entry.parameters]), module.entry.root.shape
    _check_flags("parameters", module.free_parameters, inputs)
    _check_flags("output", module.free_outputs, output)
    _check_aliases(module, inputs, output)


def _check_flags(name: str, flags: tuple[bool, ...], shape: Shape) -> None:
    if len(flags) not in (0, 1, len(shape.leaves), len(shape.elements)):
        wanted = f"one, or one for each of {len(shape.leaves)}"
        raise HloError(f"allow_spmd_sharding_propagation_to_{name} has {len(flags)} flags, but should have {wanted}")


def _check_aliases(module: Module, inputs: Shape, output: Shape) -> None:
    taken: set[tuple[int, ...]] = set()
    for alias in module.aliases:
        names = f"output {_braces(alias.output)} and parameter {alias.parameter} {_braces(alias.index)}"
        source, target = _element(inputs, (alias.parameter, *alias.index)), _element(output, alias.output)
        if source is None or target is None:
            lacking = "parameter" if source is None else "output"
            raise HloError(f"input_output_alias joins {names}, but there is no such {lacking}")
        if source.bytes != target.bytes:
            raise HloError(f"input_output_alias joins {names}, but {target} and {source} differ in size")
        if (alias.parameter, *alias.index) in taken:
            raise HloError(f"input_output_alias joins {names}, but that parameter has another alias")
        taken.add((alias.parameter, *alias.index))
    if len({alias.output for alias in module.aliases}) != len(module.aliases):
        raise HloError("input_output_alias names an output twice")
    for donor in module.donors:
        if _element(inputs, (donor.parameter, *donor.index)) is None:
            raise HloError(f"buffer_donor names parameter {donor.parameter} {_braces(donor.index)}, but there is none")


def _element(shape: Shape, path: tuple[int, ...]) -> Shape | None:
    for index in path:
        if not 0 <= index < len(shape.elements):
            return None
        shape = shape.elements[index]
    return shape


def _braces(path: tuple[int, ...]) -> str:
    return f"{{{','.join(map(str, path))}}}"

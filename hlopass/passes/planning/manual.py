"""Manual regions in the planner's graph: along which axes each node has a value of its own on each device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hlopass.ir import HloError, Instruction
from hlopass.ir.collectives import KINDS, device_groups
from hlopass.ir.names import MANUAL_EXITS, SHARDY_PREFIX
from hlopass.passes.planning.graph import Graph, Node, Scope, Value
from hlopass.rules.manual import Boundary
from hlopass.sharding.annotations import Constraint
from hlopass.sharding.mesh import Axes

if TYPE_CHECKING:
    from hlopass.passes.planning.building import GraphBuilder

DEVICE_AWARE = frozenset(("partition-id", *KINDS, *[f"{kind}-start" for kind in KINDS]))


def add_boundaries(builder: GraphBuilder, op: Instruction, scope: Scope) -> list[Value]:
    """A node for each array that enters or leaves a manual region."""
    graph, is_exit, results = builder.graph, op.target in MANUAL_EXITS, []
    rows = zip(builder.operands(op, scope), op.shape.leaves, _outside(builder, op), strict=True)
    for value, shape, outside in rows:
        if outside is None:
            raise HloError("it bounds a manual region, but it or its operand has no sharding", op)
        whole, local = (shape, value.shape) if is_exit else (value.shape, shape)
        rule = Boundary(op, whole, local, outside, graph.mesh)
        node = builder.add_node(op, rule, [value], scope)
        node.constraint, node.outputs = rule.constraint, [Value(shape, node, 1, scope.trips)]
        builder.device_aware.append(node)
        results += node.outputs
    graph.values += results
    return results


def _outside(builder: GraphBuilder, op: Instruction) -> list[Constraint | None]:
    """Each whole array's constraint. GSPMD's form has that on one side of the op, and the manual axes on the other."""
    if op.target.startswith(SHARDY_PREFIX):
        return builder.constraints(op)
    sides = (op, op.operands[0]) if op.target in MANUAL_EXITS else (op.operands[0], op)
    rows = zip(*map(builder.constraints, sides), strict=True)
    return [whole and part and whole._replace(manual=_without(part.manual, whole.manual)) for whole, part in rows]


def _without(axes: Axes, removed: Axes) -> Axes:
    return tuple([axis for axis in axes if axis not in removed])


def spread_manual_axes(graph: Graph, seeds: list[Node]) -> None:
    """Sets `manual` on all that depends on a seed, up to the region's exit, or runs under such a predicate."""
    if not seeds:
        return
    declared = {axis for node in seeds for axis in _declared(node)}
    for node in seeds:
        own = (
            _declared(node) if node.is_junction or isinstance(node.rule, Boundary) else _spanned(node, graph, declared)
        )
        if not declared.issuperset(own) and any(any(n.constraint.dims) for n in graph.nodes if n.constraint):
            cause = "it works across partitions outside a manual region: is the module partitioned already?"
            raise HloError(cause, node.op)
        node.manual = own
    is_nested, changed = False, True
    while changed:
        changed = False
        for node in graph.nodes:
            sources = [value.node for value in node.inputs] + node.scope.guards
            arriving = {axis for source in sources if source.manual for axis in _varying(source, is_nested)}
            if arriving and not is_nested and isinstance(node.rule, Boundary) and not node.rule.is_exit:
                is_nested = changed = True
            if not arriving.issubset(node.manual):
                node.manual, changed = tuple(sorted(arriving.union(node.manual))), True


def _declared(node: Node) -> Axes:
    if isinstance(node.rule, Boundary):
        return node.rule.manual
    return node.constraint.manual if node.constraint else ()


def _varying(node: Node, is_nested: bool) -> Axes:
    if isinstance(node.rule, Boundary) and node.rule.is_exit:
        return _without(node.manual, node.rule.manual) if is_nested else ()
    return node.manual


def _spanned(node: Node, graph: Graph, declared: set[int]) -> Axes:
    """The axes along which a collective's devices differ. Of a `partition-id`, a region reads its own axes alone."""
    mesh = graph.mesh
    if node.op.opcode == "partition-id":
        return tuple(sorted(declared)) or mesh.all_axes
    position = {device: at for at, device in enumerate(mesh.order(mesh.all_axes))}
    groups = [
        [position[device % mesh.size] for device in group]
        for group in device_groups(node.op, mesh.size, graph.module.replica_count)
    ]

    def differs(axis: int) -> bool:
        stride, size = mesh.stride(axis), mesh.primes[axis]
        return any(len({at // stride % size for at in group}) > 1 for group in groups)

    return tuple(filter(differs, mesh.all_axes))

"""The planner's hot loops, over plain integers. Lists named `node_*` and `value_*` have an entry for each."""

from collections.abc import Sequence

_Ints = Sequence[int]

class Graph:
    def __init__(self, nodes: int, sources: _Ints, uses: _Ints, /) -> None:
        """`sources` has a node and a slot for each value, and `uses` a value, a node and a slot for each use."""

def propagate(
    graph: Graph,
    primes: _Ints,
    rules: Sequence[tuple[_Ints, Sequence[Sequence[_Ints]], _Ints, _Ints, bool]],
    node_rules: _Ints,
    constraints: Sequence[tuple[Sequence[_Ints], Sequence[bool], _Ints, _Ints]],
    node_constraints: _Ints,
    shapes: Sequence[_Ints],
    value_shapes: _Ints,
    /,
) -> tuple[list[list[list[int]]], list[int], list[int]]:
    """A table of lists of axes, and each node's and each value's entry in it. The rows are in propagation.h."""

class Router:
    def __init__(self, primes: _Ints, latencies: Sequence[float], bandwidths: Sequence[float], local: float, /) -> None:
        """The lists have an entry for each sub-axis. A slice or a mask takes `local` seconds."""

    def add(self, dims: Sequence[_Ints], partial: _Ints, combiner: int, sizes: _Ints, /) -> int:
        """The number of a new sharding. `sizes` is empty if its tiles are even."""

    def seconds(self, array_bytes: float, source: int, target: int, /) -> float:
        """The time of the cheapest route."""

    def plan(self, array_bytes: float, source: int, target: int, /) -> list[tuple[int, list[list[int]], list[int]]]:
        """Its steps, as in routes.h."""

class Problem:
    def __init__(
        self,
        graph: Graph,
        menus: Sequence[tuple[Sequence[float], Sequence[_Ints]]],
        node_menus: _Ints,
        node_trips: Sequence[float],
        value_bytes: Sequence[float],
        value_trips: Sequence[float],
        router: Router,
        /,
    ) -> None:
        """A menu has, for each label, the op's seconds and the number of each slot's sharding."""

    def cheapest_around(self, value_shardings: _Ints, /) -> list[int]:
        """For each node, the label that is cheapest between these shardings."""

    def charge_rent(self, value_rents: Sequence[float], value_copy_rents: Sequence[float], /) -> None:
        """Prices memory: the seconds for holding each whole array, and for holding a resharded copy of it."""

    def search(self, labels: _Ints, favourites: int, /) -> tuple[list[int], float, list[list[int]]]:
        """Labels that cost no more than these, a lower bound, and so many promising labels for each node."""

    def seconds(self, labels: _Ints, /) -> float:
        """The exact cost."""

    def detours(self, labels: _Ints, /) -> list[tuple[int, int, int]]:
        """The reshards that start from another reshard's result, as (value, target, parent)."""

"""Everything that compiles or runs with XLA. Names load on first use, since most of them import jax."""

import importlib
from typing import TYPE_CHECKING, Any

_FILES = {
    "Executable": "executable",
    "NotEquivalentError": "equivalence",
    "StrategyConfig": "strategy",
    "StrategyRecorder": "strategy",
    "check_equivalent": "equivalence",
    "compile_with_given_strategy": "compiling",
    "compile_with_search": "searching",
    "compile_without_auto_sharding": "compiling",
    "evaluate": "simulation",
    "load_marker_handler": "marker",
    "partition_with_xla": "stock",
    "random_inputs": "simulation",
}

__all__ = sorted(_FILES)

if TYPE_CHECKING:
    from hlopass.backend.compiling import compile_with_given_strategy as compile_with_given_strategy
    from hlopass.backend.compiling import compile_without_auto_sharding as compile_without_auto_sharding
    from hlopass.backend.equivalence import NotEquivalentError as NotEquivalentError
    from hlopass.backend.equivalence import check_equivalent as check_equivalent
    from hlopass.backend.executable import Executable as Executable
    from hlopass.backend.marker import load_marker_handler as load_marker_handler
    from hlopass.backend.searching import compile_with_search as compile_with_search
    from hlopass.backend.simulation import evaluate as evaluate
    from hlopass.backend.simulation import random_inputs as random_inputs
    from hlopass.backend.stock import partition_with_xla as partition_with_xla
    from hlopass.backend.strategy import StrategyConfig as StrategyConfig
    from hlopass.backend.strategy import StrategyRecorder as StrategyRecorder
else:

    def __getattr__(name: str) -> Any:
        if name not in _FILES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_FILES[name]}"), name)

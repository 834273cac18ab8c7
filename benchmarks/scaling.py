"""Prints how the time and the memory of `spmd` grow with the layers of a model, and with its devices.

python -m benchmarks.scaling
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import hlopass
from benchmarks.models import transformer
from hlopass.sharding.units import format_bytes, format_seconds

_CASES = (
    ("75 layers", 75, "data=2,model=4"),
    ("10x the layers", 750, "data=2,model=4"),
    ("4,096 devices", 75, "data=256,model=16"),
)
_ROUNDS = 3
_RUN = """
import sys, time, hlopass
from benchmarks.measure import peak_memory
module, start = hlopass.read_module(sys.argv[1]), time.perf_counter()
hlopass.run_passes(module, "spmd")
print(time.perf_counter() - start, peak_memory())
"""


def measure(paths: list[Path]) -> list[list[float]]:
    """The median seconds and memory for each module. They take turns, so that a slow spell of the machine hits all."""
    rounds = [
        [subprocess.check_output([sys.executable, "-c", _RUN, path]).split() for path in paths] for _ in range(_ROUNDS)
    ]
    return np.median(np.array(rounds, float), axis=0).tolist()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        paths, sizes = [Path(scratch, f"{number}.pb") for number in range(len(_CASES))], []
        for path, (_, layers, mesh) in zip(paths, _CASES, strict=True):
            module = transformer(layers, mesh, fsdp=True, batch=512, heads=64)
            hlopass.write_module(module, path)
            sizes.append(sum(map(len, module.computations)))
        figures = measure(paths)
    base_seconds, base_memory = figures[0]
    for (label, _, mesh), size, (seconds, memory) in zip(_CASES, sizes, figures, strict=True):
        print(
            f"{label:15}{size:8,} instructions, {mesh:18}{format_seconds(seconds):>8} x{seconds / base_seconds:<5.1f}"
            f"{format_bytes(memory):>8} x{memory / base_memory:.1f}"
        )


if __name__ == "__main__":
    main()

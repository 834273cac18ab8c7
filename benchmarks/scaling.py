"""Prints how the time and the memory of `spmd` grow with the layers of a model, and with its devices.

python -m benchmarks.scaling
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import hlopass
from benchmarks.models import transformer
from hlopass.sharding.units import format_bytes, format_seconds

_RUN = """
import sys, time, hlopass
from benchmarks.measure import peak_memory
module, start = hlopass.read_module(sys.argv[1]), time.perf_counter()
hlopass.run_passes(module, "spmd")
print(time.perf_counter() - start, peak_memory())
"""


def measure(layers: int, mesh: str) -> tuple[float, ...]:
    module = transformer(layers, mesh, fsdp=True, batch=512, heads=64)
    with tempfile.TemporaryDirectory() as scratch:
        hlopass.write_module(module, path := Path(scratch, "module.pb"))
        seconds, memory = map(float, subprocess.check_output([sys.executable, "-c", _RUN, path]).split())
    size = sum(map(len, module.computations))
    print(
        f"{layers:4} layers, {size:8,} instructions, {mesh:18} {format_seconds(seconds):>8} {format_bytes(memory):>8}"
    )
    return seconds, memory


def main() -> None:
    base = measure(75, "data=2,model=4")
    for label, layers, mesh in (("10x the layers", 750, "data=2,model=4"), ("4,096 devices", 75, "data=256,model=16")):
        seconds, memory = measure(layers, mesh)
        print(f"{label}: x{seconds / base[0]:.1f} the time, x{memory / base[1]:.1f} the memory")


if __name__ == "__main__":
    main()

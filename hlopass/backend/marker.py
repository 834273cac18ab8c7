"""Adds the pipeline marker to the installed XLA, as an FFI handler."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

import jax

from hlopass.ir import HloError
from hlopass.ir.names import MARKER_TARGETS

_LIBRARY = Path(__file__).with_name("libhlopass_marker.so")


@functools.cache
def load_marker_handler() -> None:
    """Lets stock XLA run, on the CPU, a marker that is a typed FFI call. Calling it again does nothing."""
    try:
        handler = ctypes.CDLL(str(_LIBRARY)).HlopassPipelineMarker
    except OSError as error:
        raise HloError(f"cannot load the pipeline marker's handler ({error}); install hlopass with pip") from None
    for target in MARKER_TARGETS:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")

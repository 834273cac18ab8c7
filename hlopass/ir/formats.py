"""Reads a module in any format, told by its contents, and writes one in the format that a name asks for."""

from __future__ import annotations

import gzip
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from hlopass.ir import files, saved, stablehlo
from hlopass.ir.dot import to_dot
from hlopass.ir.dumps import pick_dump
from hlopass.ir.errors import HloError
from hlopass.ir.files import FilePath
from hlopass.ir.module import Module
from hlopass.ir.proto_files import from_binary_proto, from_text_proto, is_text_proto, to_text_proto
from hlopass.ir.protos import to_proto
from hlopass.ir.source import Source, remember
from hlopass.ir.text import from_text, holds_hlo, to_text
from hlopass.ir.verifier.structure import verify

Format = Literal["hlo", "proto", "textproto", "stablehlo", "stablehlo-bytecode", "dot"]
BINARY_FORMATS = ("proto", "stablehlo-bytecode")

_WRITERS: dict[Format, Callable[[Module], str | bytes]] = {
    "hlo": to_text,
    "proto": to_proto,
    "textproto": to_text_proto,
    "stablehlo": stablehlo.to_stablehlo,
    "stablehlo-bytecode": stablehlo.to_stablehlo_bytecode,
    "dot": to_dot,
}
_EXTENSIONS: dict[Format, tuple[str, ...]] = {
    "proto": (".pb", ".binpb", ".proto"),
    "textproto": (".pbtxt", ".txtpb", ".textproto"),
    "stablehlo": (".mlir", ".stablehlo"),
    "stablehlo-bytecode": (".mlirbc",),
    "dot": (".dot",),
}
_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh9": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}


def read_module(path: FilePath) -> Module:
    """The verified module in a file, in an XLA dump folder, or on stdin for "-"."""
    if path != "-" and os.path.isdir(path):  # noqa: PTH112 (a Path raises for a name that is too long)
        path = pick_dump(Path(path))
    return parse_module(files.read_bytes(path), files.display_name(path))


def parse_module(data: bytes | str, file: str | None = None, first_line: int = 1) -> Module:
    """The verified module in HLO text, a proto or StableHLO, gzipped or not.

    `file` and `first_line` say where the data came from, for errors.
    """
    return parse_any(data, file, first_line)[0]


def parse_any(data: bytes | str, file: str | None = None, first_line: int = 1) -> tuple[Module, Format]:
    """What `parse_module` returns, and the format that it was in."""
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise HloError(f"expected a module as text or bytes, not a {type(data).__name__}; `read_module` takes a path")
    source = Source(file)
    try:
        files.check_size(len(data))
        data = data if isinstance(data, str) else files.unzip(bytes(data))
        if isinstance(data, bytes) and _is_binary(data):
            module, found = _from_binary(data)
        else:
            text = saved.unfence(saved.decode(data), r"HloModule|ENTRY|func\.func|computations")
            module, found = _from_any_text(text)
            source = Source(file, text, first_line)
        verify(module)
    except HloError as error:
        if error.line is not None:
            error.line += first_line - 1
        source.place(error)
        raise
    remember(module, source)
    return module, found


def write_module(module: Module, path: FilePath, format: Format | None = None) -> None:
    """Writes a module atomically; "-" is stdout. The format is the one that the extension names, or else text."""
    write_data(serialize(module, format or format_for(path)), path)


def write_data(data: bytes, path: FilePath) -> None:
    """Writes bytes atomically, zipped if the name ends in `.gz`."""
    is_zipped = os.fspath(path).lower().endswith(".gz")
    files.write_atomically(path, gzip.compress(data, compresslevel=6, mtime=0) if is_zipped else data)


def format_for(path: FilePath) -> Format:
    """The format that a file's extension names."""
    extension = Path(os.fspath(path).lower().removesuffix(".gz")).suffix
    return next((name for name, extensions in _EXTENSIONS.items() if extension in extensions), "hlo")


def serialize(module: Module, format: Format) -> bytes:
    """The module in a format."""
    if format not in _WRITERS:
        raise HloError(f"there is no format {format!r}; the formats are {', '.join(_WRITERS)}")
    data = _WRITERS[format](module)
    return data.encode() if isinstance(data, str) else data


def _is_binary(data: bytes) -> bool:
    if data.startswith((stablehlo.BYTECODE_MAGIC, *_ARCHIVES)):
        return True
    # A log may have control characters before the module, and a proto may quote HLO but starts with a field.
    return not saved.is_text(data) and (data.startswith((b"\x0a", b"\x12")) or b"HloModule " not in data)


def _from_binary(data: bytes) -> tuple[Module, Format]:
    if data.startswith(stablehlo.BYTECODE_MAGIC):
        return stablehlo.from_stablehlo(data), "stablehlo-bytecode"
    for magic, kind in _ARCHIVES.items():
        if data.startswith(magic):
            raise HloError(f"it is a {kind} archive; unpack it first (only gzip is read as it is)")
    return from_binary_proto(data), "proto"


def _from_any_text(text: str) -> tuple[Module, Format]:
    if "{" in text and not holds_hlo(text):
        if stablehlo.holds_stablehlo(text):
            return stablehlo.from_stablehlo(text), "stablehlo"
        if is_text_proto(text):
            return from_text_proto(text), "textproto"
    return from_text(text), "hlo"

"""Reads and writes bytes: within the size limit, atomically, and with errors that name the file."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hlopass.ir import limits, saved
from hlopass.ir.errors import HloError

FilePath = str | os.PathLike[str]

_CHUNK_BYTES = 1 << 20
_GZIP_LAYERS = 2  # a browser or a web server may zip a zipped file again
_DESCRIPTOR_PATH = re.compile(r"/dev/std(?P<name>out|err)|/(?:dev|proc/self)/fd/(?P<number>\d{1,9})")


def display_name(path: FilePath) -> str:
    """What an error calls the input at `path`."""
    return "<stdin>" if path == "-" else os.fspath(path)


@contextlib.contextmanager
def naming(file: str | None) -> Iterator[None]:
    """Gives `file` as the place of each `HloError` inside that has none."""
    try:
        yield
    except HloError as error:
        error.file = error.file or file
        raise


def read_bytes(path: FilePath) -> bytes:
    """The contents of a file, or of stdin for "-", unzipped if they are gzip."""
    with naming(display_name(path)):
        try:
            if path == "-":
                if sys.stdin is None:
                    raise HloError("cannot read it: it is closed")
                return unzip(_read_limited(sys.stdin.buffer, "it"))
            with Path(path).open("rb") as file:
                check_size(os.fstat(file.fileno()).st_size)
                return unzip(_read_limited(file, "it"))
        except (OSError, ValueError) as error:
            raise HloError(f"cannot read it: {_reason(error)}") from None


def read_user_text(path: FilePath) -> str:
    """The text of a file such as JSON, whatever its encoding and line ends, out of any Markdown fence."""
    with naming(display_name(path)):
        return saved.unfence(saved.decode(read_bytes(path)))


def unzip(data: bytes) -> bytes:
    """What gzip holds; other data as it is."""
    for _ in range(_GZIP_LAYERS):
        if data.startswith(b"\x1f\x8b"):
            try:
                data = _read_limited(gzip.GzipFile(fileobj=io.BytesIO(data)), "unzipped, it")
            except EOFError:
                raise HloError("the gzip data is cut off; copy or download the file again") from None
            except (gzip.BadGzipFile, zlib.error) as error:
                raise HloError(f"the gzip data is damaged: {error}") from None
    return data


def check_size(size: int, subject: str = "it") -> None:
    """Refuses input past the size limit."""
    if size > limits.MAX_FILE_BYTES:
        raise HloError(f"{subject} is larger than the limit of {limits.MAX_FILE_BYTES >> 20} MiB")


def _read_limited(stream: io.BufferedIOBase | BinaryIO, subject: str) -> bytes:
    buffer = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        buffer.write(chunk)
        check_size(buffer.tell(), subject)
    return buffer.getvalue()


def write_atomically(path: FilePath, data: bytes | str) -> None:
    """Replaces a file whole or not at all, through any symlink, and keeps its permissions.

    "-" is stdout. A device or a pipe is written in place. Raises `BrokenPipeError` if the reader
    of a pipe has gone, and `HloError` for any other failure.
    """
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    with naming("<stdout>" if path == "-" else os.fspath(path)):
        try:
            _write(os.fspath(path), content)
        except BrokenPipeError:
            raise
        except (OSError, ValueError) as error:
            raise HloError(f"cannot write it: {_reason(error)}") from None


def _write(path: str, data: bytes) -> None:
    if path == "-":
        _write_stdout(data)
    elif named := _DESCRIPTOR_PATH.fullmatch(path):
        # Opening it anew would truncate a file that the shell opened with `>>`.
        number = int(named["number"] or {"out": 1, "err": 2}[named["name"]])
        with open(number, "wb", closefd=False) as stream:
            stream.write(data)
    elif path.endswith(os.sep) or (Path(path).exists() and not Path(path).is_file()):
        with open(path, "wb") as stream:  # noqa: PTH123 (a Path would drop the final slash)
            stream.write(data)
    else:
        _replace(Path(os.path.realpath(path)), data)


def _write_stdout(data: bytes) -> None:
    if sys.stdout is None:
        raise HloError("cannot write it: it is closed")
    sys.stdout.flush()
    if not hasattr(sys.stdout, "buffer"):  # a notebook's, or a StringIO
        sys.stdout.write(data.decode(errors="backslashreplace"))
        return
    rest = memoryview(data)
    while rest:  # an unbuffered stream may take only a part
        rest = rest[sys.stdout.buffer.write(rest) or 0 :]
    sys.stdout.flush()


def _replace(target: Path, data: bytes) -> None:
    try:
        old = target.stat()
    except FileNotFoundError:
        old = None
    if old and not os.access(target, os.W_OK):
        raise HloError("cannot write it: it is read-only")
    temporary = target.with_name(f".hlopass-{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as stream:
            if old:
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.fchown(stream.fileno(), old.st_uid, old.st_gid)
                with contextlib.suppress(OSError):  # some file systems have no modes
                    os.fchmod(stream.fileno(), stat.S_IMODE(old.st_mode))
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def _reason(error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error)
    return reason[:1].lower() + reason[1:]

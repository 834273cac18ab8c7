"""A golden test is an HLO file that states its own command, with the output that is expected beside it."""

from __future__ import annotations

import contextlib
import difflib
import io
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

_RUN = re.compile(r"^//[ \t]*RUN:[ \t]*hlopass-opt\b(.*)$", re.MULTILINE)
_NO_CHECK = re.compile(r"^//[ \t]*NO-CHECK\b", re.MULTILINE)
_SEPARATOR = "\n// -----\n\n"
_SNIFFED_CHARACTERS = 4096


class _Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def __str__(self) -> str:
        """The module, and then the rest as comments: an expected file is itself valid input."""
        notes = [f"// stderr: {line}".rstrip() for line in self.err.splitlines()]
        notes += [f"// exit code: {self.code}"] * (self.code != 0)
        return self.out + "".join(f"{note}\n" for note in notes)


def is_golden(path: Path) -> bool:
    """Whether this is an HLO or StableHLO file with a `// RUN: hlopass-opt` line near its start."""
    if path.suffix not in (".hlo", ".mlir"):
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(_RUN.search(file.read(_SNIFFED_CHARACTERS)))


def check_golden(path: str | os.PathLike[str], update: bool = False) -> None:
    """Runs the file's command, and raises `AssertionError` unless it prints what `NAME.expected` holds.

    The output is also verified and run against the input, unless the file has a `// NO-CHECK` line.
    `update` writes the expected file in place of comparing with it, once that check has passed.
    """
    path = Path(path).resolve()
    text, expected_path = path.read_text(encoding="utf-8-sig"), path.with_suffix(".expected")
    commands = _RUN.findall(text)
    if len(commands) != 1:
        raise AssertionError(f"{path} needs one line like `// RUN: hlopass-opt %s --passes=dce`, not {len(commands)}")
    outcome = _run(path, commands[0])
    if outcome.code == 0 and not _NO_CHECK.search(text):
        checked = _run(path, f"{commands[0]} --verify-each --check")
        if checked.code != 0:
            raise AssertionError(f"the output of {path} fails its check (`// NO-CHECK` skips it):\n{checked.err}")
    expected = expected_path.read_text(encoding="utf-8-sig") if expected_path.exists() else None
    if expected is not None and str(outcome) in (expected, _reprinted(expected, outcome)):
        return
    if update:
        expected_path.write_text(str(outcome), encoding="utf-8", newline="\n")
    elif expected is None:
        raise AssertionError(f"{expected_path} is missing; `pytest --update-golden` writes it as:\n{outcome}")
    else:
        lines = expected.splitlines(keepends=True), str(outcome).splitlines(keepends=True)
        difference = "".join(difflib.unified_diff(*lines, str(expected_path), "output"))
        raise AssertionError(f"the output has changed; `pytest --update-golden` accepts it\n{difference}")


def _run(path: Path, command: str) -> _Outcome:
    """Runs in this process, for speed, and in the file's folder, so that no message holds a machine's paths."""
    from hlopass.cli import main

    out, err = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(path.parent):
        places = {"%s": path.name, "%S": ".", "%t": scratch}
        words = [re.sub("%[sSt]", lambda found: places[found[0]], word) for word in shlex.split(command)]
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main(words)
    return _Outcome(code, out.getvalue(), err.getvalue().replace(scratch, "%t"))


def _reprinted(expected: str, outcome: _Outcome) -> str:
    """The expected text as the installed jaxlib prints it, since versions spell the same module differently."""
    from hlopass.ir import HloError, parse_module, to_text

    if str(outcome) == expected or not expected.startswith("HloModule"):
        return expected
    modules, mark, notes = re.split(r"^(// stderr:|// exit code:|\Z)", expected, maxsplit=1, flags=re.MULTILINE)
    try:
        return _SEPARATOR.join(to_text(parse_module(part)) for part in modules.split(_SEPARATOR)) + mark + notes
    except HloError:
        return expected

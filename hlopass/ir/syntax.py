"""Finds the line and cause of faults in HLO text that XLA's parser misreads, dies of, or words badly."""

from __future__ import annotations

import bisect
import re
import time
from collections.abc import Iterator

import jaxlib.version

from hlopass.ir import limits, xla
from hlopass.ir.child import XlaCrashError, XlaError
from hlopass.ir.errors import HloError
from hlopass.ir.verifier.op import MalformedError
from hlopass.ir.verifier.shardings import check_tiles
from hlopass.ir.verifier.structure import parameter_fault

_NUMBERS = r"[-\d, ]*+"
_TILING = re.compile(
    rf"devices *= *\[({_NUMBERS})\] *(?:<= *\[({_NUMBERS})\] *(?:T *\(({_NUMBERS})\))?|({_NUMBERS})(?=[a-z}}]))"
)
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"?')
_NEWER_SYNTAX = re.compile(r"[\w.]#\d+[,)]")  # an element of a tuple, written as an operand
_COMPLAINT = re.compile(r"was parsing (\d+):(\d+): error: (.*)")
_DEFINITION = re.compile(
    r"^[ \t]*(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) "
    r"(?:get-tuple-element\((?:.* )?%?([\w.-]+)\), index=(-?\d{1,19})|[a-z-]+\()",
    re.MULTILINE,
)
_SHOWN_COLUMNS = 100
_SEARCH_SECONDS = 3


def error_at(text: str, position: int, cause: str) -> HloError:
    """An error that shows the text around a position, and gives its line."""
    begin = max(text.rfind("\n", 0, position) + 1, position - _SHOWN_COLUMNS // 2)
    shown = text[begin : begin + _SHOWN_COLUMNS].partition("\n")[0].strip()
    error = HloError(f"{shown}\n  {cause}" if shown else cause)
    error.line = text.count("\n", 0, position) + 1
    return error


def check_device_lists(text: str) -> None:
    """XLA's parser fills a short list of devices with zeros, and cuts a long one."""
    seen = set()
    for tiling in _TILING.finditer(text):
        if tiling[0] in seen:
            continue
        tiles, iota, order, devices = [[int(n[:30]) for n in re.findall(r"-?\d+", p or "")] for p in tiling.groups()]
        try:
            check_tiles(tiles, devices, iota, order or range(len(iota)))
        except MalformedError as fault:
            before = _STRING.sub(_closed, text[text.rfind("\n", 0, tiling.start()) + 1 : tiling.start()])
            if '"' not in before and "//" not in before:
                raise _in_instruction(text, tiling.start(), f"its sharding {{{tiling[0][:60]}}} {fault}") from None
        else:
            seen.add(tiling[0])


def _closed(string: re.Match[str]) -> str:
    return "" if len(string[0]) > 1 and string[0].endswith('"') else '"'


def _in_instruction(text: str, position: int, cause: str) -> HloError:
    return error_at(text, text.rfind("\n", 0, position) + 1, cause)


def explain(text: str, failure: XlaError) -> HloError:
    """The error for text on which XLA's parser failed."""
    if complaints := _COMPLAINT.findall(str(failure)):
        return _syntax_error(text, complaints)
    if known := next(_fatal_faults(text), None):
        return known
    cause = str(failure).partition("\n")[0]
    if isinstance(failure, XlaCrashError) and (position := _crash_position(text)) is not None:
        reshape = re.search(r"StaticExtentProduct.* shape: (\S+) operand: (\S+)", cause)
        return error_at(text, position, f"{reshape[2]} cannot be reshaped to {reshape[1]}" if reshape else cause)
    return HloError(cause)


def _crash_position(text: str) -> int | None:
    """Where the line starts on which the parser dies: with the text cut off before it, it only complains."""

    def crashes(end: int) -> bool:
        if time.monotonic() > deadline:
            raise TimeoutError
        try:
            xla.parse(text[:end])
        except XlaError as error:
            return isinstance(error, XlaCrashError)
        return False

    deadline = time.monotonic() + _SEARCH_SECONDS
    starts = [0, *(found.end() for found in re.finditer("\n", text.rstrip()))]
    try:
        return starts[bisect.bisect(starts, False, lo=1, key=crashes) - 1]
    except TimeoutError:
        return None


def _syntax_error(text: str, complaints: list[tuple[str, str, str]]) -> HloError:
    # XLA lists each reading that it tried. These two only introduce or end the one that counts.
    real = [each for each in complaints if "as a nested instruction" not in each[2]] or complaints
    line, column, cause = max(real, key=lambda each: (int(each[0]), int(each[1])))
    lines = text.split("\n", int(line))
    current = lines[min(int(line), len(lines)) - 1]
    position = sum(len(each) + 1 for each in lines[: int(line) - 1]) + max(int(column) - 1, 0)
    cause = cause[:300].rstrip(":")
    version = jaxlib.version.__version__
    if _NEWER_SYNTAX.search(current) and tuple(map(int, re.findall(r"\d+", version)[:2])) < (0, 12):
        cause = (
            f"this text needs a newer jaxlib than the installed {version}; "
            "upgrade jax and jaxlib (0.12 needs Python 3.12), or dump the module as a proto"
        )
    elif (missing := re.fullmatch(r"instruction does not exist: (\S+)", cause)) and re.search(
        rf"(?:^|[\s%]){re.escape(missing[1])}\s*=", text[position - int(column) + 1 :].partition("\n}")[0]
    ):
        cause = f"it uses %{missing[1]} before that is defined; define operands first, and allow no cycle"
    elif not text.rstrip().endswith("}") or (position >= len(text.rstrip()) - 1 and text.count("{") > text.count("}")):
        cause += "; the text seems to be cut off"
    elif unknown := re.search(r'Unknown opcode: \S+|unexpected attribute "[^"]*"', cause):
        cause = f"{unknown[0]}; if that is no typo, this text needs a newer jaxlib than the installed {version}"
    return error_at(text, min(position, len(text.rstrip())), cause)


def _fatal_faults(text: str) -> Iterator[HloError]:
    """What makes the parser abort or overflow its stack."""
    code = _STRING.sub(lambda string: " " * len(string[0]), text)
    depth = 0
    for bracket in re.finditer(r"[()]", code):
        depth += 1 if bracket[0] == "(" else -1
        if depth > limits.MAX_TUPLE_DEPTH + 1:
            cause = f"its tuples nest deeper than the limit of {limits.MAX_TUPLE_DEPTH}"
            yield _in_instruction(text, bracket.start(), cause)
    parameters: list[tuple[int, int]] = []
    for found in re.finditer(r"\bparameter\( *(\d{1,19})|^[ \t]*\}|\Z", code, re.MULTILINE):
        if found[1]:
            parameters.append((int(found[1]), found.start()))
            continue
        for expected, (number, position) in enumerate(sorted(parameters)):
            if number != expected:
                yield _in_instruction(text, position, parameter_fault(number, expected))
        parameters = []
    yield from _missing_elements(text, code)
    for named in re.finditer(r"\{mesh\[[^\]\n]{0,999}\][^\[\n]{0,999}\[([^\]\n]{0,999})\]", code):
        axes = re.findall(r"'([^']*)'(?!:)", named[1])
        if len(set(axes)) < len(axes):
            yield _in_instruction(
                text, named.start(), f"its sharding uses the axis {max(axes, key=axes.count)!r} twice"
            )


def _missing_elements(text: str, code: str) -> Iterator[HloError]:
    sizes: dict[str, int] = {}
    for found in _DEFINITION.finditer(code):
        name, shape, operand, index = found.groups()
        size = sizes.get(operand)
        if size is not None and not 0 <= int(index) < size:
            yield _in_instruction(text, found.start(), f"index={index} is not in a tuple of {size}")
        inner, count = shape[1:-1] if shape.startswith("(") else "", 1
        while count:
            inner, count = re.subn(r"\([^()]*\)|\[[^\]]*\]|\{[^{}]*\}", "_", inner)
        sizes[name] = inner.count(",") + bool(inner)

"""HLO text, through XLA's parser and printer, with the parts that they would lose."""

from __future__ import annotations

import re

from hlopass.ir import saved, syntax, xla
from hlopass.ir.child import XlaError
from hlopass.ir.errors import HloError
from hlopass.ir.header import read_header, with_header
from hlopass.ir.message import NO_ATTRIBUTES, attributes
from hlopass.ir.module import Module
from hlopass.ir.protos import from_proto, to_proto

_NOT_HLO = "it is not HLO: it has no `HloModule` line and no computation"
_ELIDED_TARGET = "hlopass.elided_constant"
_STAND_IN = f'custom-call(), custom_call_target="{_ELIDED_TARGET}"'
_IN_LITERAL = r'(?:[^\n"=c.]|\.(?!\.)|(?<=index)=)'
_ELIDED = re.compile(rf"constant(?<=[\]}})\s]constant)\({_IN_LITERAL}*+(?:\.\.\.{_IN_LITERAL}*)+\)")
_MINUS_ZERO = re.compile(r"-0(?<=[(,{ /]-0)(?=[,)} ])")
_FLOAT_CONSTANT = re.compile(r"=\s*(?:b?f|c)\d\w*\[[^\]]*\](?:\{[^}]*\})?\s*constant\((?:[^()]++|\([^()]*\))*+\)")
# A log's prefix may stand before it, but then the line must go on as a header does.
_HEADER = re.compile(r"HloModule[ \t]+[^\s,]+[ \t]*(?:,\s*\w+\s*=|,?[ \t]*$|\s(?:ENTRY\b|//))", re.MULTILINE)
_OPENING = re.compile(
    r"^[ \t]*(?:HloModule\b|FileNames$|(?:ENTRY\s+)?%?[\w.\-]+\s*(?:\{|\([^\n]*\{[ \t]*$)|ENTRY\s+%?[\w.\-]+\s*\()",
    re.MULTILINE,
)
_ENTRY = re.compile(r"ENTRY(?<![\w\"%.]ENTRY)\s")
_CLOSING = re.compile(r"\n[ \t]*\}[ \t]*(?:,[^\n]*)?(?:\n|\Z)")


def from_text(text: str) -> Module:
    """The module in HLO text, not yet verified. An elided constant, `{...}`, has no literal.

    Lines before the module, and after its last computation, are skipped.
    """
    begin, has_header = _find_start(text)
    if not has_header:
        text = f"{text[:begin]}HloModule module {text[begin:]}"
    text = saved.excerpt(text, begin, _find_end(text, begin))
    syntax.check_device_lists(text)
    # XLA's parser would fill an elided constant with arbitrary values.
    guarded, elided = _ELIDED.subn(_STAND_IN, text)
    if _MINUS_ZERO.search(guarded):  # XLA prints "-0", but reads that as the integer 0
        guarded = _FLOAT_CONSTANT.sub(lambda found: _MINUS_ZERO.sub("-0.0", found[0]), guarded)
    try:
        module = from_proto(xla.parse(guarded))
    except XlaError as error:
        raise syntax.explain(guarded, error) from None
    except HloError as error:  # a proto cannot hold very deep tuples
        raise syntax.explain(guarded, XlaError(error.cause)) from None
    if elided:
        for instruction in module.instructions():
            if instruction.target == _ELIDED_TARGET:
                instruction.opcode, instruction.attrs = "constant", NO_ATTRIBUTES
    read_header(text, text.index("HloModule"), module)
    return module


def to_text(module: Module) -> str:
    """The module as HLO text."""
    # Newer XLA refuses to print a constant that has no values.
    stand_in = attributes(custom_call_target=_ELIDED_TARGET)
    try:
        text = xla.render(to_proto(module, header=False, elided=stand_in))
    except XlaError as error:
        raise HloError(f"the module cannot be written as text: {error}") from None
    text = text.replace(", api_version=API_VERSION_UNSPECIFIED", "")  # the default, which the parser refuses by name
    return with_header(text.replace(_STAND_IN, "constant({...})"), module)


def holds_hlo(text: str) -> bool:
    """Whether the text has a header or an ENTRY computation."""
    return bool(_headers(text) or re.search(r"^[ \t]*ENTRY\s", text, re.MULTILINE))


def _headers(text: str) -> list[int]:
    """Where headers start, outside comments and strings."""
    starts = [header.start() for header in _HEADER.finditer(text)]
    return [at for at in starts if not re.search(r'^\s*(//|#)|"', text[max(at - 500, 0) : at].rpartition("\n")[2])]


def _find_start(text: str) -> tuple[int, bool]:
    if "{" not in text and "HloModule" not in text:  # far quicker than the searches below
        raise HloError(_NOT_HLO if text and not text.isspace() else "it is empty")
    headers = _headers(text)
    whole = [at for at, end in zip(headers, [*headers[1:], len(text)], strict=False) if _ENTRY.search(text, at, end)]
    if len(whole) > 1:
        cause = "a second module starts here; keep one in a file, or part them by `// -----` for --split-input-file"
        raise syntax.error_at(text, whole[1], cause)
    if headers:
        return (whole or headers)[0], True
    opening = _OPENING.search(text)
    if opening is None:
        raise HloError(_NOT_HLO)
    return opening.start(), opening[0].endswith("HloModule")


def _find_end(text: str, begin: int) -> int:
    """Where the last computation ends. XLA would take the last one of a cut-off dump as its entry."""
    entry = _ENTRY.search(text, begin)
    if entry is None:
        if "entry_computation_layout" in text or "FileNames" in text:
            raise syntax.error_at(
                text, len(text.rstrip()), "there is no ENTRY computation; the text seems to be cut off"
            )
        return len(text)
    closings = list(_CLOSING.finditer(text, entry.end()))
    if not closings or _OPENING.search(text, closings[-1].end()):
        return len(text)
    return closings[-1].end()

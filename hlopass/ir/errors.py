"""The errors and warnings that hlopass reports to its users."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hlopass.ir.graph import Instruction


class HloError(Exception):
    """A problem with the user's input: where it is, what it is, and what to do about it."""

    def __init__(self, cause: str, instruction: Instruction | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.instruction = instruction
        self.file: str | None = None
        self.line: int | None = None
        self.pass_name: str | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        label = f"error in {self.pass_name}" if self.pass_name else "error"
        what = self.cause if self.instruction is None else f"{self.instruction}\n  {self.cause}"
        return f"{place}: {label}: {what}" if place else f"{label}: {what}"


class HloWarning(UserWarning):
    """The result is right, but costs more than the user would expect."""

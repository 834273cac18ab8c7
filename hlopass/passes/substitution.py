"""Replaces many instructions of a computation in linear time."""

from __future__ import annotations

from hlopass.ir import Instruction

_WIDE = 32


class Substitution:
    """Changing one operand takes as long as its user has operands, and a model's result has thousands.

    So a user that wide waits, and takes all its new operands at once in `settle` or `finish`. Until then
    it counts among the users of both the old and the new ones, and so keeps both from being removed.
    """

    def __init__(self) -> None:
        self.waiting: dict[Instruction, None] = {}
        self._successors: dict[Instruction, Instruction] = {}

    def replace(self, old: Instruction, new: Instruction) -> None:
        """Makes the users of `old` take `new`, and removes `old`, now or in `finish`, unless `new` uses it."""
        assert old.parent is not None
        new = self._latest(new)
        wide = [user for user in old.users if len(user.operands) > _WIDE and user is not new]
        if not wide or new in old.users:
            for user in wide:
                self.settle(user)
            old.replace_uses_with(new)
            _remove_if_unused(old)
            return
        for user in wide:
            del old.users[user]
        old.replace_uses_with(new)
        for user in wide:
            old.users[user] = new.users[user] = self.waiting[user] = None
        self._successors[old] = new

    def settle(self, user: Instruction) -> None:
        """Gives a user the operands that it is waiting for."""
        self.waiting.pop(user, None)
        for operand in user.operands + user.after:
            while operand in self._successors:
                operand = self._successors[operand]
                operand.users.pop(user, None)
        if user.parent is not None:
            user.set_operands(map(self._latest, user.operands), map(self._latest, user.after))

    def finish(self) -> list[Instruction]:
        """Completes every replacement, and returns the instructions that this removed."""
        for user in list(self.waiting):
            self.settle(user)
        for old in self._successors:
            old.replace_uses_with(self._latest(old))  # an op made meanwhile may have taken it from a wide user
        removed = [old for old in reversed(self._successors) if _remove_if_unused(old)]
        self._successors.clear()
        return removed

    def _latest(self, instruction: Instruction) -> Instruction:
        while instruction in self._successors:
            instruction = self._successors[instruction]
        return instruction


def _remove_if_unused(op: Instruction) -> bool:
    if op.users or op.parent is None or op.opcode == "parameter":
        return False
    op.parent.remove(op)
    return True

"""Makes pytest collect golden files. Installing hlopass switches it on."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from hlopass.testing.golden import check_golden, is_golden


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds `--update-golden`."""
    group = parser.getgroup("hlopass")
    group.addoption("--update-golden", action="store_true", help="rewrite the expected output of golden HLO tests")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Each file that states its own `hlopass-opt` command is a test."""
    return _GoldenFile.from_parent(parent, path=file_path) if is_golden(file_path) else None


class _GoldenFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield _GoldenTest.from_parent(self, name=self.path.stem)


class _GoldenTest(pytest.Item):
    def runtest(self) -> None:
        check_golden(self.path, update=self.config.getoption("--update-golden"))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if excinfo.errisinstance(AssertionError) else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name

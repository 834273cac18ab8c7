"""Runs random examples, and reports how many passed."""

import os

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from tests.properties.sketch import SEED, Sketch

EXAMPLES = int(os.environ.get("HLOPASS_EXAMPLES", "3"))
SHRINKS = os.environ.get("HLOPASS_SHRINK", "1") != "0"


@pytest.fixture
def for_examples(record_property):
    """Runs `check(sketch)` on the profile's examples, or on `times` as many."""

    def run(check, times=1):
        ran = 0

        @seed(SEED)
        @settings(
            max_examples=EXAMPLES * times + 1,  # the first takes every choice's first option
            database=None,
            report_multiple_bugs=False,
            phases=[Phase.generate, *[Phase.shrink] * SHRINKS],
        )
        @given(st.data())
        def example(data):
            nonlocal ran
            check(Sketch(data.draw))
            ran += 1

        example()
        record_property("examples", ran)

    return run


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    if total := sum(dict(report.user_properties).get("examples", 0) for report in reports):
        terminalreporter.write_line(f"{total} random examples passed")

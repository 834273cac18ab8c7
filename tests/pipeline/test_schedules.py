import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlopass import HloError
from hlopass.pipeline import Schedule, Task, simulate

COUNTS = st.integers(1, 6)


@given(st.sampled_from(["gpipe", "1f1b", "inference"]), COUNTS, st.integers(1, 12))
def test_the_bubble_and_the_memory_have_their_closed_forms(name, meshes, microbatches):
    timeline = simulate(Schedule.named(name, meshes, microbatches))
    assert timeline.bubble == pytest.approx((meshes - 1) / (microbatches + meshes - 1))
    held = {"gpipe": microbatches, "1f1b": min(meshes, microbatches), "inference": 1}
    assert timeline.peak_memory[0] == held[name]


@given(COUNTS, st.integers(1, 4), st.integers(2, 4))
def test_interleaving_divides_the_idle_time(meshes, rounds, chunks):
    timeline = simulate(Schedule.named("interleaved", meshes, rounds * meshes, chunks))
    assert timeline.bubble == pytest.approx((meshes - 1) / (chunks * rounds * meshes + meshes - 1))


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([[Task(0, 0), Task(0, 1)], [Task(1, 0)]], "never runs the forward of stage 1 for microbatch 1"),
        ([[Task(0, 0), Task(0, 0)]], "twice"),
        ([[Task(0, 0, True), Task(0, 0)], [Task(1, 0), Task(1, 0, True)]], "deadlocks: mesh 0 cannot start"),
    ],
)
def test_a_schedule_that_cannot_run(tasks, message):
    with pytest.raises(HloError, match=message):
        Schedule(tasks)

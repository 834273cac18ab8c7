import pytest

import hlopass
from hlopass.cli import main
from hlopass.rules.registry import tables
from tests.programs import after, collectives

NORM = """
ENTRY main {
  x = f32[8,6,4] parameter(0), sharding={devices=[%s]<=[4]}
  scale = f32[4] parameter(1)
  ROOT y = f32[8,6,4] custom-call(x, scale), custom_call_target="norm", sharding={devices=[%s]<=[4]}
}"""


@pytest.fixture(autouse=True)
def forget_the_rule():
    yield
    tables()[1].pop("norm", None)


def call_in(module):
    return next(op for op in module.instructions() if op.target == "norm")


def test_a_registered_rule_cuts_the_call_with_no_communication():
    hlopass.register_rule("norm", "b s d, d -> b s d", replicated="d")
    partitioned = after(hlopass.parse_module(NORM % ("2,2,1", "2,2,1")))
    assert call_in(partitioned).shape.dims == (4, 3, 4)
    assert not collectives(partitioned)


def test_a_replicated_factor_reaches_the_call_whole():
    hlopass.register_rule("norm", "... d, d -> ... d", replicated="d")
    assert call_in(after(hlopass.parse_module(NORM % ("1,1,4", "1,1,4")))).shape.dims[2] == 4


def test_the_command_takes_a_rule(tmp_path, capsys):
    (tmp_path / "in.hlo").write_text(NORM % ("4,1,1", "4,1,1"))
    assert main([str(tmp_path / "in.hlo"), "--passes=spmd", "--rule", "norm=b s d, d -> b s d; replicated=d"]) == 0
    assert "f32[2,6,4]{2,1,0} custom-call" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("b s d, d", 'needs one "->"'),
        ("b s d -> b s d", "has 1 operands, but the call has 2"),
        ("b d, d -> b d", "gives 2 dimensions"),
        ("b s d, s -> b s d", "should have size s=6"),
        ("b s d!, d -> b s d", "cannot read"),
    ],
)
def test_a_rule_that_does_not_fit_says_why(rule, message):
    with pytest.raises(hlopass.HloError, match=message):
        hlopass.register_rule("norm", rule)
        after(hlopass.parse_module(NORM % ("4,1,1", "4,1,1")))

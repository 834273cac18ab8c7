import jaxlib._hlo
import pytest

import hlopass
from hlopass.rules import coverage
from hlopass.rules.registry import tables
from tests.programs import after, collectives

# Where XLA's name for an opcode is not its text without the dashes.
SPELLINGS = {
    "clz": "countleadingzeros", "cos": "cosine", "sin": "sine", "exp": "exponential", "expm1": "exponentialminusone",
    "log1p": "logplusone", "optimizationbarrier": "optbarrier", "populationcount": "popcnt",
}  # fmt: skip


def test_every_opcode_has_a_rule_or_is_listed():
    listed = [*tables()[0], *coverage.STRUCTURAL, *coverage.COLLECTIVES, *coverage.REPLICATED, *coverage.REFUSED]
    known = {SPELLINGS.get(name[1:].lower(), name[1:].lower()) for name in jaxlib._hlo.HloOpcode.__members__}
    assert not known - {opcode.replace("-", "") for opcode in listed}


def calling(attributes):
    return hlopass.parse_module(f"""
        ENTRY main {{
          x = f32[8,4] parameter(0), sharding={{devices=[4,1]<=[4]}}
          ROOT y = f32[8,4] custom-call(x), custom_call_target="mystery", {attributes}
        }}""")


def test_a_call_with_no_rule_is_replicated_with_a_warning():
    with pytest.warns(hlopass.HloWarning, match='no rule for custom call "mystery"'):
        partitioned = after(calling("sharding={devices=[4,1]<=[4]}"))
    assert [op.opcode for op in collectives(partitioned)] == ["all-gather"]


def test_a_side_effect_with_no_rule_is_refused():
    with pytest.raises(hlopass.HloError, match="side effects and no rule"):
        after(calling("custom_call_has_side_effect=true"))


def test_a_side_effect_on_one_device_runs_once():
    partitioned = after(calling("custom_call_has_side_effect=true, sharding={maximal device=2}"))
    [call] = [op for op in partitioned.instructions() if op.target == "mystery"]
    assert call.parent is not partitioned.entry
    assert call.shape.dims == (8, 4)


def test_a_dynamic_size_is_refused_by_name():
    module = hlopass.parse_module("""
        ENTRY main {
          x = f32[8] parameter(0), sharding={devices=[4]<=[4]}
          n = s32[] parameter(1)
          ROOT y = f32[<=8] set-dimension-size(x, n), dimensions={0}
        }""")
    with pytest.raises(hlopass.HloError, match=r"(?s)%y .*changes at run time"):
        after(module)

from pathlib import Path

import pytest

import hlopass
from benchmarks import models
from tests.programs import after, collectives

HEADER = """
HloModule m, num_partitions=4
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
"""
SUM = "all-reduce(%s), channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true, to_apply=add"
PRODUCT = """
  x = f32[4,2] parameter(0), sharding={devices=[1,4]<=[4]}
  y = f32[2,4] parameter(1), sharding={devices=[4,1]<=[4]}
  part = f32[4,4] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
"""


def verify(text):
    hlopass.run_passes(hlopass.parse_module(HEADER + text), "verify-spmd")


def test_a_partial_sum_may_be_negated_but_not_squashed():
    text = "ENTRY e { %s t = f32[4,4] %s(part)  ROOT r = f32[4,4] %s, sharding={replicated} }"
    verify(text % (PRODUCT, "negate", SUM % "t"))
    with pytest.raises(hlopass.HloError, match="tanh needs the whole sum"):
        verify(text % (PRODUCT, "tanh", SUM % "t"))


def test_a_product_after_an_exchange_of_blocks_is_not_taken_for_partial():
    """Permutes move the cut off the contracted dimension. The module is stored, so no cheaper route replaces them."""
    module = hlopass.read_module(Path(__file__).with_name("exchange_then_dot.hlo"))
    assert len(collectives(module, "collective-permute")) == 6
    hlopass.run_passes(module, "verify-spmd")


def test_an_output_that_only_claims_to_be_replicated():
    with pytest.raises(hlopass.HloError, match="claims to be replicated"):
        verify("ENTRY e { ROOT id = u32[] partition-id(), sharding={replicated} }")


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_collective_needs_a_predicate_that_its_group_shares(is_shared):
    text = f"""
        yes {{ v = f32[] parameter(0)  ROOT s = f32[] {SUM % "v"} }}
        no {{ ROOT w = f32[] parameter(0) }}
        ENTRY e {{
          flags = pred[1] parameter(0), sharding={{{"replicated" if is_shared else "devices=[4]<=[4]"}}}
          flag = pred[] reshape(flags)
          one = f32[] constant(1)
          chosen = f32[] conditional(flag, one, one), true_computation=yes, false_computation=no
          ROOT out = f32[1] reshape(chosen), sharding={{devices=[4]<=[4]}}
        }}"""
    if is_shared:
        verify(text)
    else:
        with pytest.raises(hlopass.HloError, match="whose predicate may differ"):
            verify(text)


@pytest.mark.parametrize(
    "build", [lambda: models.transformer(2), lambda: models.transformer(1, fsdp=True), models.experts]
)
def test_every_deleted_all_reduce_is_caught(build):
    partitioned = after(build(), "spmd{latency=1e-6}")
    count = len(collectives(partitioned, "all-reduce"))
    assert count
    for number in range(count):
        mutant = partitioned.clone()
        op = collectives(mutant, "all-reduce")[number]
        op.opcode, op.attrs, op.called = "copy", hlopass.ir.attributes(), ()
        with pytest.raises(hlopass.HloError, match=r"partial|claims to be replicated"):
            hlopass.run_passes(mutant, "verify-spmd")

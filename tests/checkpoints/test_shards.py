"""The shard planner."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.checkpoints.header import Spec
from prep.checkpoints.tensor_names import weight_groups
from prep.checkpoints.writing import pack

FAMILIES = [
    ["weight"],
    ["comfy_quant", "weight", "weight_scale"],
    ["scale_input", "scale_weight", "weight"],
    ["weight", "weight_scale_inv"],
    ["g_idx", "qweight", "qzeros", "scales"],
    ["weight", "weight.absmax", "weight.quant_state.bitsandbytes__nf4"],
    ["down_proj_blocks", "down_proj_scales"],
]


@given(st.lists(st.tuples(st.sampled_from(FAMILIES), st.integers(0, 50)), min_size=1), st.integers(1, 200))
def test_shards_are_full_ordered_and_oversized_only_for_one_weight(layers, limit):
    specs = [Spec(f"{n}.{part}", "U8", (size,)) for n, (parts, size) in enumerate(layers) for part in parts]
    sizes = [len(parts) * size for parts, size in layers]
    shards = pack(weight_groups(specs), limit)
    held = [sorted({int(spec.name.split(".")[0]) for spec in shard}) for shard in shards]
    assert [spec for shard in shards for spec in shard] == specs
    assert [n for each in held for n in each] == list(range(len(layers)))
    assert all(len(each) == 1 or sum(sizes[n] for n in each) <= limit for each in held)
    assert all(sum(sizes[n] for n in [*one, after[0]]) > limit for one, after in itertools.pairwise(held))


@pytest.mark.parametrize("other", ["a.bias", "a.b.weight", "ab.weight_scale", "a.weight_g"])
def test_other_tensors_are_not_tied_to_a_weight(other):
    assert len(weight_groups([Spec(name, "U8", ()) for name in ("a.weight", other)])) == 2

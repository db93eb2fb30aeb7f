import contextlib
import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from prep.inference.payload import BadPayload, Payload, check, check_values, distance

IDS = np.arange(10, 16)
STATES = np.random.default_rng(0).normal(size=(6, 3, 8)).astype(np.float32)


def in_memory(values):
    return Payload(IDS, "F32", values.shape, lambda start, stop: values[start:stop].tobytes())


def changed(*changes):
    values = STATES.copy()
    for place, value in changes:
        values[place] = value
    return values


def checked(path, **tensors):
    tensors = {"token_ids": IDS, "hidden_states": STATES} | tensors
    save_file({name: np.ascontiguousarray(each) for name, each in tensors.items() if each is not None}, path)
    check(payload := Payload.open(path), IDS, 3, 8)
    return payload


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_good_file_passes_and_reads_back(dtype, tmp_path):
    values = changed((np.s_[:5, 1], 0)).astype(dtype)
    assert np.array_equal(
        checked(tmp_path / "hs", hidden_states=values).values(2, 6), values[2:].astype("f4")
    )


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"token_ids": None}, "it has no token_ids"),
        ({"hidden_states": None}, "it has no hidden_states"),
        ({"token_ids": IDS.astype(np.int32)}, "are I32 [6], not a row of I64"),
        ({"token_ids": IDS[None]}, "are I64 [1, 6], not a row of I64"),
        ({"token_ids": np.array([10, 11, 12, 99, 98, 15])}, "at position 3: 99 for 13"),
        ({"token_ids": IDS[:4]}, "4 token ids for the row's 6; they agree up to position 4"),
        ({"hidden_states": STATES[:, 0]}, "are F32 [6, 8], not floats of [tokens, slots, hidden]"),
        ({"hidden_states": STATES.astype(np.int32)}, "are I32 [6, 3, 8], not floats"),
        ({"hidden_states": STATES[:5]}, "the length of its states is 5, not 6"),
        ({"hidden_states": STATES[:0]}, "the length of its states is 0, not 6"),
        ({"hidden_states": STATES[:, :2]}, "the number of slots of its states is 2, not 3"),
        ({"hidden_states": STATES[..., :7]}, "the hidden size of its states is 7, not 8"),
        (
            {"hidden_states": changed((np.s_[1, 0, :3], np.nan), (np.s_[4, 2, 1], -np.inf))},
            "3 NaN and 1 infinite values, in slots [0, 2]",
        ),
        ({"hidden_states": changed((np.s_[:, 1], -0.0))}, "its slots [1] are all zero"),
        ({"hidden_states": STATES.astype(ml_dtypes.float8_e4m3fn)}, "scales do not fit its F8_E4M3 states"),
        ({"hidden_states_scales": np.ones((6, 1, 1), "f4")}, "scales do not fit its F32 states"),
    ],
)
def test_each_fault_is_named(tensors, message, tmp_path):
    with pytest.raises(BadPayload, match=re.escape(message)):
        checked(tmp_path / "hs", **tensors)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_file_that_is_cut_off_is_a_fault(kept, tmp_path):
    checked(path := tmp_path / "hs")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(BadPayload):
        Payload.open(path)


def test_a_long_row_is_checked_in_chunks_to_its_end():
    values = np.ones((16_384, 4, 256), np.float32)
    values[0, 0, 0] = values[-1, 3, -1] = np.nan
    tracemalloc.start()
    try:
        with pytest.raises(BadPayload, match=re.escape("2 NaN and 0 infinite values, in slots [0, 3]")):
            check_values(in_memory(values))
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 3
    finally:
        tracemalloc.stop()


def test_a_cast_that_overflows_is_detected():
    with pytest.raises(BadPayload, match="1 infinite"):
        check_values(in_memory(changed((np.s_[0, 0, 0], 1e5))).stored_as("F16"))


def test_fp8_scales_each_token_by_its_largest_magnitude():
    values = changed((np.s_[0, 0, 0], -26_000), (np.s_[5], 0))
    stored = in_memory(values).stored_as("F8_E4M3")
    check_values(stored)
    np.testing.assert_allclose(stored.scales[:5, 0, 0], np.abs(values[:5]).max(axis=(1, 2)) / 448)
    assert (np.abs(stored.values(0, 6) - values) <= np.abs(values) / 16 + stored.scales / 512).all()


def test_one_huge_token_does_not_hide_a_wrong_slot():
    ours = changed((np.s_[0], 26_000))
    theirs = ours.copy()
    theirs[1:, 2] *= 1.6
    assert distance(in_memory(ours), in_memory(theirs)) == pytest.approx(0.6 * 5 / 6)


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        ("BF16", ml_dtypes.bfloat16),
        ("F16", np.float16),
        ("F32", np.float32),
        ("F8_E4M3", ml_dtypes.float8_e4m3fn),
    ],
)
def test_only_finite_values_other_than_zero_make_a_slot_valid(dtype, kind):
    limits = ml_dtypes.finfo(kind)
    good, bad = [float(limits.max), float(limits.smallest_subnormal)], [0.0, np.inf, np.nan]
    for value in [*good, *bad]:
        for sign in (1, -1):
            values = changed((np.s_[:, 1], 0), (np.s_[5, 1, 7], sign * value)).astype(kind)
            payload = Payload(IDS, dtype, values.shape, lambda a, b, values=values: values[a:b].tobytes())
            with (
                contextlib.nullcontext() if value in good else pytest.raises(BadPayload, match=r"slots \[1\]")
            ):
                check_values(payload)

"""The pickle interpreter, against Python's own, and its limits."""

import collections
import os
import pickle
import pickletools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.checkpoints.readers import pickles
from prep.checkpoints.readers.pickles import Global, OpaqueKey, read_pickle
from prep.core.errors import InputError

KEYS = st.text(max_size=5) | st.integers(-(2**62), 2**62)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(DATA, st.integers(0, 5))
def test_plain_data_is_read_as_pickle_reads_it(value, protocol):
    data = pickle.dumps([value, value], protocol)
    found = read_pickle(b"xx" + data + b"rest", "it", 2)
    assert (found.value, found.end) == (pickle.loads(data), 2 + len(data))


def test_every_opcode_has_an_operation():
    assert set(pickles._OPERATIONS) == {each.name for each in pickletools.opcodes}


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("protocol", range(6))
def test_a_call_becomes_a_placeholder(protocol):
    data = pickle.dumps(collections.OrderedDict(a=RunsCode()), protocol)
    call = read_pickle(data, "it").value.items["a"]
    assert isinstance(call.maker, Global) and (call.maker.name, call.arguments) == ("mkdir", ("ran",))
    assert not Path("ran").exists()
    pickle.loads(data)
    assert Path("ran").exists()


def test_a_key_whose_hash_would_take_forever_is_not_hashed():
    doubled = b"N" + b"2\x86" * 200  # a tuple of 2^200 values
    [key] = read_pickle(b"}" + doubled + b"Ns.", "it").value
    assert isinstance(key, OpaqueKey)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"(" * 2000 + b".", "nests more than"),
        (b"N" * 500 + b".", "too large"),
        (b"\x8e" + (2**60).to_bytes(8, "little") + b"abc", "cut off"),
        (b"h\x05..", "damaged pickle"),
        (b"NNa..", "no list"),
        (b"}N\x87..", "lacks its operands"),
        (b"}(Nu..", "damaged pickle"),
        (b"\xff..", "damaged pickle"),
        (b"", "cut off"),
    ],
)
def test_a_bad_pickle_is_an_input_error(data, said):
    with pytest.raises(InputError, match=said):
        read_pickle(data, "it", most_operations=400 if said == "too large" else 10_000)

import struct

import gguf
import numpy as np
import pytest

from prep.ggml.decode import decoder
from prep.ggml.header import TYPES
from tests.gguf_made import same_bits

IDS = {kind.name: number for number, kind in TYPES.items()}
NO_DECODER = {"F64", "I8", "I16", "I32", "I64", "Q8_1", "Q2_0", "F8_E4M3"}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random_blocks(name, count):
    return np.random.default_rng(IDS[name]).integers(0, 256, (count, TYPES[IDS[name]].block_bytes), np.uint8)


def test_every_type_that_the_package_names_is_known():
    assert {kind.name: kind.value for kind in gguf.GGMLQuantizationType}.items() <= IDS.items()


@pytest.mark.parametrize("name", sorted(IDS.keys() - NO_DECODER - {"Q8_K", "Q1_0"}))
def test_random_blocks_decode_as_in_the_gguf_package(name):
    for blocks in (random_blocks(name, 1), random_blocks(name, 500)):
        expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])
        assert same_bits(decoder(IDS[name])(blocks.tobytes()), expected)


@pytest.mark.parametrize(
    ("name", "block", "expected"),
    [
        ("Q8_1", struct.pack("<2e32b", 0.5, 9, *range(-16, 16)), np.arange(-16, 16) / 2),
        ("Q8_K", struct.pack("<f256b16h", 0.25, *range(-128, 128), *[7] * 16), np.arange(-128, 128) / 4),
        ("Q1_0", struct.pack("<e", 3) + b"\x03" * 16, [3, 3, -3, -3, -3, -3, -3, -3] * 16),
        ("Q2_0", struct.pack("<e", -2) + bytes([0b11100100]) * 16, [2, -0.0, -2, -4] * 16),
        ("F8_E4M3", b"\x01\x38\x7e\x80\xf8\x7f\xff", [2**-9, 1, 448, -0.0, -256, np.nan, np.nan]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_types_that_the_package_lacks_follow_their_layouts(name, block, expected):
    assert same_bits(decoder(IDS[name])(block * 3), np.tile(np.array(expected, np.float32), 3))


@pytest.mark.peer
@pytest.mark.parametrize("name", sorted(IDS.keys() - {"Q2_0", "F8_E4M3"}))
def test_sizes_and_random_blocks_agree_with_libggml(name):
    from tests import llama_cpp

    theirs = llama_cpp.traits(IDS[name])
    assert (theirs.name.decode().upper(), theirs.block_values, theirs.block_bytes) == TYPES[IDS[name]]
    if name not in NO_DECODER:
        data = random_blocks(name, (1 << 20) // theirs.block_values).tobytes()
        assert same_bits(decoder(IDS[name])(data), llama_cpp.to_float(IDS[name], data))

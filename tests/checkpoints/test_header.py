"""The header reader and writer, tested against the reference library."""

import io
import itertools
import pickle
import zipfile

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.checkpoints.folders import Blob
from prep.checkpoints.header import Spec, encode_header, file_order, read_header
from prep.checkpoints.names import weight_groups
from prep.checkpoints.writing import pack
from prep.core.errors import InputError
from prep.stores.files import Input
from tests.safetensors_made import BITS, framed, parse

names = st.text(max_size=6)
specs = st.dictionaries(
    names, st.tuples(st.sampled_from(list(BITS)), st.lists(st.integers(0, 8), max_size=3)), max_size=6
).map(lambda table: [Spec(name, dtype, tuple(shape)) for name, (dtype, shape) in table.items()])
junk = st.sampled_from(
    [None, 0, -1, 1.0, True, "", "F32", "f32", [], {}, [0], [0, 0], [0, 4], [4, 0], [1.0], [True], [0, 0, 0]]
    + [[2**63, 4, 0], [0, 2**63, 4], [2**64], {"a": 1}, {"a": "b"}, {"a": None}, {"a": "\ud800"}]
)


def ours(content):
    blob = Blob("it", len(content), Input("it", "hub"), lambda at, size: content[at : at + size])
    return read_header(blob)[1]


@st.composite
def files(draw):
    """Valid files, and files with one fault."""
    header, size = {}, 0
    for spec in draw(specs):
        span = [size, size := size + spec.bytes]
        header[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": span}
    fault = draw(st.sampled_from(["none", "field", "field", "metadata", "length", "padding", "drop"]))
    if header and fault == "field":
        entry = header[draw(st.sampled_from(list(header)))]
        entry[draw(st.sampled_from([*entry, "extra"]))] = draw(junk.filter(lambda v: v != {"a": "\ud800"}))
    elif header and fault == "drop":
        del header[draw(st.sampled_from(list(header)))]
    elif fault == "metadata":
        header["__metadata__"] = draw(junk)
    elif fault == "length":
        size = max(0, size + draw(st.integers(-2, 2)))
    text = framed(header)[8:]
    if fault == "padding":
        before, after = (draw(st.sampled_from([b"", b" ", b"\n", b"\t", b"\0", b"x"])) for _ in "ab")
        text = before + text + after
    return framed(text, bytes(n % 251 for n in range(size)))


@settings(max_examples=400)
@given(files())
def test_the_reader_agrees_with_the_reference_on_what_is_valid_and_what_it_holds(content):
    try:
        expected = parse(content)
    except safetensors.SafetensorError:
        with pytest.raises(InputError):
            ours(content)
    else:
        found = {
            t.name: (t.dtype, list(t.shape), content[t.start : t.start + t.bytes]) for t in ours(content)
        }
        assert found == expected


@given(specs, st.dictionaries(names, names))
def test_written_tensors_are_aligned_and_the_reference_reads_them(specs, metadata):
    specs = file_order([spec for spec in specs if spec.size * BITS[spec.dtype] % 8 == 0])
    header = encode_header(specs, metadata)
    content = header + bytes(sum(spec.bytes for spec in specs))
    assert len(header) % 64 == 0
    assert header == encode_header(specs, dict(reversed(metadata.items())))
    assert {n: t[:2] for n, t in parse(content).items()} == {s.name: (s.dtype, list(s.shape)) for s in specs}
    for each in ours(content):
        assert each.start % (max(1, BITS[each.dtype] // 8) if each.bytes % 64 else 64) == 0


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


WHOLE = framed({"a": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}}, bytes(9))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>502</title>", "HTML page"),
        (pickle.dumps({"a": 1}, 2), "pickle"),
        (zipped(), "pickle"),
        (b"GGUF\3\0\0\0" + bytes(40), "GGUF"),
        (b'{"error": "Invalid credentials"}', "JSON"),
        (b"", "empty"),
        (WHOLE + b"x", "1 stray"),
        ((2**31).to_bytes(8, "little") + b"{}", "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impostor_is_named(content, named):
    with pytest.raises(InputError, match=named):
        ours(content)


def test_a_download_cut_anywhere_is_called_cut_off():
    for size in range(1, len(WHOLE)):
        with pytest.raises(InputError, match="cut off"):
            ours(WHOLE[:size])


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

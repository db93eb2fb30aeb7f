"""One target for each parser. A target takes any bytes, and may raise nothing but a PrepError."""

import contextlib
import functools
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from prep.checkpoints.checkpoint import open_checkpoint
from prep.checkpoints.header import LAYERS, Spec, encode_header, joined, narrowed
from prep.cli.adapter import hydra_errors
from prep.cli.overrides import as_typed, rewrite
from prep.cli.presets import Presets
from prep.core import settings
from prep.core.errors import PrepError
from prep.core.quantities import parse_count, parse_size, show_count, show_size
from prep.core.secrets import redact, redact_all
from prep.engine.manifest import FileEntry, Manifest
from prep.ggml.model import open_model
from prep.stores.files import Input
from prep.text.where import Logic, parse_where
from tests.fuzz import curation, releasing, torch_seeds

MARK = b"\x1f"
NEXT = b"\x1e"
"""Parts the files or the arguments of one input."""


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes, Path], None]
    seeds: list[bytes]
    stretch: int = 2_000
    check_bounds: bool = False
    """Compile its kernels with a check of every index, since a read out of bounds seldom crashes."""

    def run(self, data: bytes, folder: Path) -> None:
        with contextlib.suppress(PrepError):
            self.parse(stretched(data, self.stretch), folder)


def stretched(data: bytes, size: int) -> bytes:
    """Repeats what stands between two marks, so that a short input reaches deep nesting and slow regexes."""
    parts = data.split(MARK, 4 if size else 0)  # in a binary format, a mark is a byte like any other
    return b"".join(p * max(1, size // len(p)) if n % 2 and p else p for n, p in enumerate(parts))


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")  # as Python reads a command line


def safetensors(data: bytes, folder: Path) -> None:
    """`header NEXT tensors` is given its true length, which a mutation would seldom keep."""
    header, parted, rest = data.partition(NEXT)
    path = folder / "one.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + rest if parted else data)
    found = open_checkpoint(str(path))
    assert all(tensor.start + tensor.bytes <= tensor.source.size for tensor in found.tensors)
    moved = narrowed(found.metadata, found.tensors, lambda name: f"x.{name}")
    encode_header(found.tensors, joined([narrowed(found.metadata, found.tensors), moved]))


def _read_some(path: Path) -> None:
    found = open_checkpoint(str(path))
    encode_header(found.tensors, found.metadata)
    for tensor in found.tensors[:8]:
        length = min(tensor.bytes, 100)
        assert len(tensor.source.peek(tensor.start + tensor.bytes - length, length)) == length


def torch_file(data: bytes, folder: Path) -> None:
    (path := folder / "a.pt").write_bytes(data)
    _read_some(path)


def torch_pickle(data: bytes, folder: Path) -> None:
    """The pickle is put into a sound archive, which a mutation would seldom keep."""
    torch_file(torch_seeds.archive(data), folder)


def dcp(data: bytes, folder: Path) -> None:
    (folder / "a.distcp").write_bytes(torch_seeds.CHUNK)
    (path := folder / ".metadata").write_bytes(data)
    _read_some(path)


def gguf(data: bytes, folder: Path) -> None:
    first, _, second = data.partition(NEXT)
    (folder / "m-00001-of-00002.gguf").write_bytes(first)
    (folder / "m-00002-of-00002.gguf").write_bytes(second)
    model = open_model(str(folder / "m-00001-of-00002.gguf"))
    for tensor in model.tensors:
        assert not tensor.size or tensor.start + tensor.bytes <= tensor.file.size
        np.broadcast_to(np.uint8(0), model.shape(tensor))


def index(data: bytes, folder: Path) -> None:
    for number, name in enumerate("ab", 1):
        if not (shard := folder / f"m-0000{number}-of-00002.safetensors").exists():
            shard.write_bytes(encode_header([Spec(name, "U8", (1,))], {}) + b"\0")
    (path := folder / "m.safetensors.index.json").write_bytes(data)
    found = open_checkpoint(str(path))
    json.dumps(redact_all(found.index_metadata), indent=1)


def manifest(data: bytes, folder: Path) -> None:
    body, _, files = data.partition(NEXT)
    (folder / "a.prep.files.jsonl").write_bytes(files)
    (path := folder / "a.prep.json").write_bytes(body)
    found = Manifest.read(path)
    assert found.key and found.bytes >= 0 and found.as_input()
    show_size(found.bytes + sum(each.bytes or 0 for each in found.inputs))
    redact_all([found.settings, found.stats, [dict(rank) for rank in found.ranks]])
    for entry in found.files:
        entry.checked(folder)
    for _, content in found.serialise():
        b"".join(content)


class _Presets(Presets):
    """Lists the folders once."""

    groups = Presets().groups
    options = functools.cache(Presets.options)


def overrides(data: bytes, folder: Path) -> None:
    sweep, *typed = _text(data).split(NEXT.decode(), 3)
    rewritten = rewrite(typed, _Presets(), sweep=bool(sweep))
    for each in rewritten:
        as_typed(each)
    with hydra_errors():
        for each in OverridesParser.create().parse_overrides(rewritten):
            if not each.is_sweep_override():
                OmegaConf.update(OmegaConf.create(), each.key_or_group, each.value())


def units(data: bytes, folder: Path) -> None:
    with contextlib.suppress(PrepError):
        assert 0 <= (count := parse_count(_text(data))) < 2**63 and show_count(count)
    with contextlib.suppress(PrepError):
        assert 0 < (size := parse_size(_text(data))) < 2**63 and show_size(size)
    with contextlib.suppress(PrepError):
        assert settings.number(_text(data)) >= 0
    settings.set_of(settings.positive)(_text(data))


def where(data: bytes, folder: Path) -> None:
    found = parse_where(_text(data))
    repr(found)  # recurses, as the filter does
    pending = [found.root]
    while pending:
        if isinstance(node := pending.pop(), Logic):
            pending += node.parts
        else:
            "".join(map(str, (node.field, *node.values))).encode()  # Arrow takes UTF-8 alone


def secrets(data: bytes, folder: Path) -> None:
    assert "hunter2" not in redact(f"{_text(data).replace('hunter2', '')} s3://me:hunter2@host/a")


def gguf_file(keys: dict[str, bytes], name: str = "w", shape: tuple[int, ...] = (2, 1)) -> bytes:
    """With one F32 tensor. A key's value is its type and then its bytes."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text)) + text.encode()

    head = b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys)) + b"".join(string(k) + v for k, v in keys.items())
    head += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, 0)
    return head + bytes(-len(head) % 32 + 8)


def _gguf_seeds() -> list[bytes]:
    def part(number: int) -> bytes:
        keys = {"split.no": number, "split.count": 2, "split.tensors.count": 2}
        return gguf_file({name: struct.pack("<II", 4, n) for name, n in keys.items()}, f"w{number}")

    keys = {
        "general.alignment": struct.pack("<II", 4, 32),
        "tokens": struct.pack("<IIQ", 9, 8, 17) + struct.pack("<Qc", 1, b"a") * 17,
        "nested": struct.pack("<IIQIQf", 9, 9, 1, 6, 1, 0.5),
        "comfy.gguf.orig_shape.w": struct.pack("<IIQQQ", 9, 10, 2, 2, 1),
    }
    return [gguf_file({}), gguf_file(keys), part(0) + NEXT + part(1)]


def _safetensors_seeds() -> list[bytes]:
    specs = [Spec("a.weight", "F32", (1, 2)), Spec("b", "F4", (2,)), Spec("c", "U8", (0,))]
    header = encode_header(specs, {LAYERS: '{"layers":{"a":{"format":[1]},"z":{}}}'})
    return [header[8:] + NEXT + bytes(9), encode_header(specs, {}) + bytes(9)]


def index_file(**changes: object) -> bytes:
    files = {"a": "m-00001-of-00002.safetensors", "b": "m-00002-of-00002.safetensors"}
    return json.dumps({"metadata": {"total_size": 2}, "weight_map": files} | changes).encode()


def manifest_file(**changes: object) -> bytes:
    files, inputs = [FileEntry("a.bin", 1, "00", 1, {"n": 1})], [Input("/in", "data", 1, 1)]
    made = Manifest(Path("a.prep.json"), "shard", {"k": [1]}, "f", inputs, files, {"s": 0.5}, ranks=[{}])
    [(_, [content])] = made.serialise()
    return json.dumps(json.loads(content) | changes).encode()


_MANIFESTS = [
    manifest_file(),
    manifest_file(files={"path": "a.prep.files.jsonl", "count": 1})
    + NEXT
    + b'{"path":"b","bytes":1,"sha256":"00"}\n',
]
_OVERRIDES = [
    b"\x1etask=shard\x1einput=[a,'b c',[1.10]]\x1esteps.a.dataset.where=x > 1",
    b"\x1edataset={path:a,n:{b:null}}\x1e~out\x1ehydra.job.name=${oc.env:A,b}",
    b"\x1eout=a\x1f\\\x1fb'\x1e+x=${a.${b}}",
    b"m\x1ebudget=10m,1b\x1eseed=range(1,5)\x1ex=sort(choice(int(1.5),2),reverse=true)",
    b"m\x1eformat=glob(*,exclude=[npy])\x1ex=tag(a,interval(0,1))",
]
_CONDITIONS = [
    b"score >= 3 and meta.lang in ['en', 'de']",
    b"not (-1.5 < column('a b') <= 2 or x is not null) and ok != false",
    b"\x1fa and \x1fb == '\\u00e9'",
]
_SECRETS = [
    b"https://me:pw@host:80/a?sig=1,s3://b/c",
    b"db.password=x&token=y hf_" + b"a" * 30,
    b"\x1fhttp://a/b \x1f?x=1",
]
TARGETS = {
    "safetensors": Target(safetensors, _safetensors_seeds()),
    "torch_pickle": Target(torch_pickle, torch_seeds.PICKLES, stretch=100_000),
    "torch_file": Target(torch_file, torch_seeds.FILES, stretch=0),
    "dcp": Target(dcp, torch_seeds.METADATA, stretch=0),
    "gguf": Target(gguf, _gguf_seeds()),
    "index": Target(index, [index_file(), index_file(metadata={"a": [[1]]})]),
    "manifest": Target(manifest, _MANIFESTS),
    "overrides": Target(overrides, _OVERRIDES, stretch=600),  # Hydra's parser is slow, though linear
    "units": Target(units, [b"3e9", b"1.5B", b"3_000", b"[1k,'2M']"]),
    "where": Target(where, _CONDITIONS),
    "secrets": Target(secrets, _SECRETS, stretch=100_000),
    "fasttext": Target(curation.fasttext, curation.MODELS, stretch=0, check_bounds=True),
    "ftz": Target(curation.fasttext, curation.QUANTISED_MODELS, stretch=0, check_bounds=True),
    "crawl": Target(curation.crawl, curation.CRAWLS, stretch=0),
    "crawl_record": Target(curation.crawl_record, curation.RECORDS, stretch=0),
    "domains": Target(curation.domains, curation.DOMAINS, stretch=60_000, check_bounds=True),
    "dedup_index": Target(curation.dedup_index, [bytes(1_000)], stretch=0),
    "rename": Target(releasing.rename, releasing.RULES, stretch=200),
    "tokenizer": Target(releasing.gguf_tokenizer, releasing.TOKENIZERS, stretch=20_000),
}

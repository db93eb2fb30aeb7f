"""Targets for the rules of `rename`, and for a tokenizer on its way into a GGUF file."""

import functools
import json
from pathlib import Path

from gguf import Keys

from prep.checkpoints.checkpoint import Checkpoint, open_checkpoint
from prep.checkpoints.folders import Blob
from prep.checkpoints.header import Spec, encode_header
from prep.checkpoints.renaming import apply_renamings, read_renamings
from prep.ggml.writing import encode_metadata
from prep.quant.gguf.vocabulary import read_vocabulary

_ROWS = 300


@functools.cache
def _checkpoint(folder: Path) -> Checkpoint:
    shapes = {
        "h.0.qkv.weight": (16, 8),
        "h.0.qkv.bias": (16,),
        "h.0.w": (2, 4, 8),
        "step": (),
        "none": (0, 4),
    }
    specs = [Spec(name, "F32", shape) for name, shape in shapes.items()]
    (path := folder / "m.safetensors").write_bytes(encode_header(specs, {}) + bytes(4 * 209))
    return open_checkpoint(str(path))


def rename(data: bytes, folder: Path) -> None:
    (path := folder / "rules.yaml").write_bytes(data)
    config = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 8}
    made = apply_renamings(_checkpoint(folder), read_renamings(str(path)), config).checkpoint
    encode_header(made.tensors, {})
    assert all(len(tensor.read(0, tensor.bytes)) == tensor.bytes for tensor in made.tensors)


def gguf_tokenizer(data: bytes, folder: Path) -> None:
    """Two lines: tokenizer.json, in which `BYTES` stands for 256 tokens, and tokenizer_config.json."""
    single_bytes = ",".join(f'"<0x{byte:02X}>":{byte + 20}' for byte in range(256)).encode()
    tokenizer, _, settings = data.replace(b"BYTES", single_bytes, 1).partition(b"\n")
    files = {}
    for name, content in {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}.items():
        (folder / name).write_bytes(content)
        files[name] = Blob.of(folder / name)
    found = read_vocabulary(files, {"eos_token_id": 0}, _ROWS).metadata
    encode_metadata(found)
    tokens = found[Keys.Tokenizer.LIST]
    assert len(set(tokens)) == len(tokens) == _ROWS
    assert all(0 <= number < _ROWS for key, number in found.items() if key.endswith("_token_id"))


def tokenizer_files(model=(), settings=(), **changes) -> bytes:
    tokenizer = {
        "model": {"vocab": {"<s>": 0, "a": 1, "b": 2, "ab": 3}, "merges": ["a b"], **dict(model)},
        "added_tokens": [{"id": 0, "content": "<s>", "special": True}],
        "pre_tokenizer": {"type": "ByteLevel"},
    }
    text = "\n".join(map(json.dumps, (tokenizer | changes, {"eos_token": "<s>", **dict(settings)})))
    return text.replace('"BYTES": 0', "BYTES").encode()


RULES = [
    b"h.#.qkv: {to: [l.#.q, l.#.k, l.#.v], permute: true, split: kv_heads}\nstep: null\n",
    b"h.#.w:\n  to: [l.#.e.#.a, l.#.e.#.b]\n  transpose: true\nnone: &a !!str 'b'\n",
    b'"h.#.w": {to: ["\\u00e9#", b#], split: stack}\n',
]
_START = {"single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {}}], "special_tokens": {"s": {"ids": [0]}}}
TOKENIZERS = [
    tokenizer_files(settings={"chat_template": "{{ messages[1].content }}<s>\u00e9"}),
    tokenizer_files({"ignore_merges": True}, post_processor={"type": "TemplateProcessing", **_START}),
    tokenizer_files(
        {"vocab": {"<s>": 0, "a": 1, "aa": 2, "BYTES": 0}, "merges": [["a", "a"]], "byte_fallback": True},
        {"added_tokens_decoder": {"5": {"content": "<x>", "rstrip": True}}},
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "split": False},
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}]},
    ),
]

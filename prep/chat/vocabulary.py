"""Encodes rendered chats in batches, with special tokens matched, and finds the tokens of a span of text."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from prep.chat.tokenizer_files import TokenizerFiles
from prep.core.arrays import Array
from prep.core.ragged import Ragged, utf8_rows
from prep.tokenizers.compiled_path import CompiledPath
from prep.tokenizers.tokenizer import NO_EOS, Json, Tokenizer, leaves
from prep.tokenizers.with_tokenizers import load_matching_specials

Span = tuple[int, int]
_WORD_SLOTS = 1 << 18
"""A small word cache, since every worker process has one and templates take most of the time."""
_SPACE_TO_META = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class Vocabulary:
    """One model's tokenizer. It is safe to share between threads."""

    def __init__(self, files: TokenizerFiles, name: str, expected_bytes: int) -> None:
        self._spec, self._reference = files.spec, None
        self.origin = (
            f"loaded by transformers, because {files.why_loaded}" if files.why_loaded else "read by prep"
        )
        if files.spec:
            tokenizer, self._reference = load_matching_specials(files.spec, name)
            self.id_of, self.token_of = self._reference.token_to_id, self._reference.id_to_token
            added = self._reference.get_added_tokens_decoder().values()
            self._around = _added_around(self._reference, files.spec)
        else:
            loaded = files.loaded
            tokenizer = _with_transformers(loaded)
            self.id_of, self.token_of = loaded.convert_tokens_to_ids, loaded.convert_ids_to_tokens
            added = loaded.added_tokens_decoder.values()
            self._around = _around(loaded.encode("a"), loaded.encode("a", add_special_tokens=False))
        self.specials: list[str] = [token.content for token in added if token.special]
        self.size, self.decode, self._encode = tokenizer.size, tokenizer.decode, tokenizer.encode
        self._path = CompiledPath(tokenizer, expected_bytes, _WORD_SLOTS)

    @property
    def leading(self) -> list[int]:
        """The ids that the tokenizer puts before a plain text, such as BOS."""
        return self._around[0]

    @property
    def trailing(self) -> list[int]:
        return self._around[1]

    def encode(self, texts: Sequence[str]) -> Ragged:
        return self._path.encode(utf8_rows(texts))

    def encode_with_masks(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> tuple[Ragged, Array]:
        """Return the ids of the texts, and for each id whether it overlaps one of its text's spans."""
        data = utf8_rows(texts)
        ids = self._path.encode(data)
        sizes = self._token_bytes
        ends = np.zeros(len(ids.values) + 1, np.int64)
        if sizes is not None:
            np.cumsum(sizes[ids.values], out=ends[1:])
        bases = ends[ids.bounds]
        # A row whose tokens do not add up to its bytes was changed by the normalizer.
        adds_up = (np.diff(bases) == data.sizes).tolist()
        mask, edges = np.zeros(len(ids.values), bool), list[int]()
        for row, (text, base) in enumerate(zip(texts, bases.tolist(), strict=False)):
            if adds_up[row]:
                edges += _in_bytes(text, spans[row], base)
            else:
                for first, end in self._token_spans(text, ids.row(row), spans[row]):
                    mask[ids.bounds[row] + first : ids.bounds[row] + end] = True
        firsts = np.searchsorted(ends, edges[::2], "right") - 1
        for first, end in zip(firsts.tolist(), np.searchsorted(ends, edges[1::2]).tolist(), strict=True):
            mask[first:end] = True
        return ids, mask

    def _token_spans(self, text: str, ids: Array, spans: Sequence[Span]) -> list[Span]:
        """Convert spans of characters to spans of tokens, the slow way."""
        if self._reference is None:
            before = self._encode([text[:edge] for span in spans for edge in span])
            edges = [shared_length(each, ids) for each in before]
            return list(zip(edges[::2], edges[1::2], strict=True))
        [encoding] = self._reference.encode_batch([text], add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return [(int(np.searchsorted(ends, a, "right")), int(np.searchsorted(starts, b))) for a, b in spans]

    @functools.cached_property
    def _token_bytes(self) -> Array | None:
        """The bytes of text that each id stands for. None if the tokenizer adds text of its own."""
        if not self._spec or "merges" not in self._spec["model"]:
            return None
        model, added = self._spec["model"], self._spec.get("added_tokens") or ()
        cutting, changing = leaves(self._spec.get("pre_tokenizer")), leaves(self._spec.get("normalizer"))
        if (
            any(step["type"] not in ("ByteLevel", "Split", "Digits") for step in cutting)
            or any(step.get("add_prefix_space") for step in cutting)
            or any(step not in ({"type": "NFC"}, _SPACE_TO_META) for step in changing)
            or any(token["lstrip"] or token["rstrip"] for token in added)
        ):
            return None
        byte_level, vocab = any(step["type"] == "ByteLevel" for step in cutting), model["vocab"]
        if not (byte_level or model.get("byte_fallback")):
            return None
        sizes = np.zeros(self.size, np.int32)
        sizes[list(vocab.values())] = list(map(len if byte_level else _piece_bytes, vocab))
        for token in added:
            sizes[self.id_of(token["content"])] = len(token["content"].encode())
        return sizes


def shared_length(a: Array, b: Array) -> int:
    """Count the ids with which both arrays begin."""
    size = min(len(a), len(b))
    differing = np.flatnonzero(a[:size] != b[:size])
    return int(differing[0]) if len(differing) else size


def _piece_bytes(piece: str) -> int:
    return 1 if len(piece) == 6 and piece.startswith("<0x") else len(piece.replace("▁", " ").encode())


def _in_bytes(text: str, spans: Sequence[Span], base: int) -> list[int]:
    """Return the edges of ordered spans as byte offsets from `base`."""
    if text.isascii():
        return [base + edge for span in spans for edge in span]
    edges, done = [], 0
    for span in spans:
        for edge in span:
            base += len(text[done:edge].encode())
            edges.append(base)
            done = edge
    return edges


def _added_around(reference: Any, spec: Json) -> tuple[list[int], list[int]]:
    if not spec.get("post_processor"):
        return [], []
    bare = {"post_processor": spec["post_processor"], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    processor = tokenizers.Tokenizer.from_str(json.dumps(bare)).post_processor
    plain = reference.encode("a")
    return _around(processor.process(plain).ids, plain.ids)


def _around(whole: list[int], plain: list[int]) -> tuple[list[int], list[int]]:
    at = next(at for at in range(len(whole) + 1) if whole[at : at + len(plain)] == plain)
    return whole[:at], whole[at + len(plain) :]


def _with_transformers(loaded: Any) -> Tokenizer:
    def encode(texts: Sequence[str]) -> list[Array]:
        rows = [loaded.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [np.array(row, np.uint32) for row in rows]

    encode([""])  # its first call changes its settings, which threads must not do at once
    return Tokenizer("transformers", len(loaded), NO_EOS, encode, lambda ids: str(loaded.decode(list(ids))))

"""Turns the rows of a dataset into token ids and loss masks, with a model's chat template."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from prep.chat.model import ChatModel, SavedTokenizer, generation_stop_ids, read_tokenizer
from prep.chat.passages import LONG_CHAT, MaskedText, Planner, ShapeCache
from prep.chat.replies import Stops
from prep.chat.rows import TextPair, Tokenized, read_row
from prep.chat.template import Template, unused_columns
from prep.chat.turns import BadChat, Chat, Turn
from prep.core.arrays import Array, Ragged, utf8_rows
from prep.core.errors import InputError, SettingsError
from prep.tokenizers.engines import Engines
from prep.tokenizers.references import load_matching_specials
from prep.tokenizers.tokenizer import NO_EOS, Json, Tokenizer, leaves

Span = tuple[int, int]
_WORD_SLOTS = 1 << 18
"""A small word cache, since every worker process has one and templates take most of the time."""
_SPACE_TO_META = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class SpanTokenizer:
    """One model's tokenizer. It is safe to share between threads."""

    def __init__(self, files: SavedTokenizer, name: str, expected_bytes: int) -> None:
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
        self._path = Engines(tokenizer, ["numba"], expected_bytes, word_slots=_WORD_SLOTS)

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
            np.cumsum(sizes.take(ids.values), out=ends[1:])
        bases = ends[ids.bounds]
        # A row whose tokens do not add up to its bytes was changed by the normalizer.
        adds_up, in_bytes = np.diff(bases) == data.sizes, list(spans)
        for row in np.flatnonzero(~adds_up | (data.sizes != list(map(len, texts)))).tolist():
            in_bytes[row] = _in_bytes(texts[row], spans[row]) if adds_up[row] else []
        edges = np.fromiter(itertools.chain.from_iterable(itertools.chain.from_iterable(in_bytes)), np.int64)
        edges += np.repeat(bases[:-1], [2 * len(own) for own in in_bytes])
        edges[::2], edges[1::2] = ends.searchsorted(edges[::2], "right") - 1, ends.searchsorted(edges[1::2])
        runs = np.diff(np.maximum.accumulate(edges), prepend=0, append=len(ids.values))
        mask = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        for row in np.flatnonzero(~adds_up).tolist():
            for first, end in self._token_spans(texts[row], ids.row(row), spans[row]):
                mask[ids.bounds[row] + first : ids.bounds[row] + end] = True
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
        sizes = np.zeros(self.size, np.int64)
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


def _in_bytes(text: str, spans: Sequence[Span]) -> list[Span]:
    """Convert ordered spans of characters to spans of UTF-8."""
    between = itertools.pairwise([0, *itertools.chain(*spans)])
    edges = itertools.accumulate([len(text[start:end].encode()) for start, end in between])
    return list(zip(edges, edges, strict=True))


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


_BATCH_CHARS = 1 << 21
_STRETCH_CHARS, _STRETCH_MARGIN = 1 << 18, 1000
"""A longer text is encoded in stretches, if the first has so many tokens more than a sample may have."""
_SHORT_OPENING = 3
"""A question may end by chance with a generation prompt that is no longer than this."""


class Sample(NamedTuple):
    ids: Array
    """uint32. Far past the encoder's `max_length` they may be 0."""
    mask: Array
    """True where the token is in the loss. It is not shifted."""


class EncodedRow(NamedTuple):
    samples: list[Sample]
    """Not truncated. Empty if the row has nothing to train on."""
    chat: Chat | None
    """None for a row of text or token ids."""


_Item = MaskedText | Sample | str
_PAST_THE_LIMIT = Sample(np.empty(0, np.uint32), np.empty(0, bool))


def _counted(stretches: Iterator[Array]) -> Array:
    """Return the ids of the first stretch, and a 0 for each later one, which takes no memory until it is written."""
    first = next(stretches)
    ids = np.zeros(len(first) + sum(map(len, stretches)), np.uint32)
    ids[: len(first)] = first
    return ids


class ChatEncoder:
    """It is safe to share between threads.

    `train_on` is `assistant`, `last` or `all`. `per_turn` gives the samples of a draft model: one for each reply,
    trained to the end of what the template writes, and no EOS after plain text. With it, a reply of a long chat
    that begins past `max_length` tokens may be returned as a sample without tokens. `only_read` is for
    rows that a model is run on: plain text gets no EOS, and a chat without a reply gives its prompt.
    """

    def __init__(
        self,
        model: ChatModel,
        *,
        train_on: str = "assistant",
        per_turn: bool = False,
        only_read: bool = False,
        trust_remote_code: bool = False,
        expected_bytes: int | None = None,
        max_length: int | None = None,
    ) -> None:
        template, files = model.template_text(), read_tokenizer(model.files, trust_remote_code)
        self._name, self._train_on = model.files.name, train_on
        self._per_turn, self._max_length = per_turn, max_length
        self._only_read, self._eos_after_text = only_read, not (only_read or per_turn)
        self._vocabulary = vocabulary = SpanTokenizer(files, self._name, expected_bytes or 0)
        self.vocab_size = vocabulary.size
        named = {name: vocabulary.id_of(token) for name, token in files.named.items()}
        self.generation_stop_ids = generation_stop_ids(model.files)
        stops = [n for n in self.generation_stop_ids if 0 <= n < self.vocab_size and vocabulary.token_of(n)]
        if (eos := named.get("eos_token")) is not None:  # servers stop at it too
            stops.insert(0 if eos in stops else len(stops), eos)
        self.stop_ids = list(dict.fromkeys(stops))
        self._stop_tokens: list[str] = [vocabulary.token_of(each) for each in self.stop_ids]
        self._pad_id: int | None = named.get("pad_token")
        self._special = re.compile("|".join(map(re.escape, vocabulary.specials)) or "(?!)")
        self._sanitizes = files.sanitizes
        sources = {"default": template} if template else files.templates
        self._shapes = {
            name: ShapeCache(
                Planner(
                    Template(source, files.named, not per_turn), Stops(self._stop_tokens), train_on, per_turn
                )
            )
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }
        openings = (shapes.planner.template.generation_prompt.strip() for shapes in self._shapes.values())
        self._openings = tuple(each for each in openings if len(each) > _SHORT_OPENING)

    @property
    def eos_id(self) -> int:
        self._require_stop_token()
        return self.stop_ids[0]

    @property
    def pad_id(self) -> int:
        return self.eos_id if self._pad_id is None else self._pad_id

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode(ids)

    def choices(self) -> dict[str, str]:
        """Describe what was chosen for this model, for the summary."""
        chosen = {"stop tokens": " ".join(self._stop_tokens) or "none", "tokenizer": self._vocabulary.origin}
        for template in (shapes.planner.template for shapes in self._shapes.values()):
            if template.switches:
                switches = ", ".join(f"{name}={value}" for name, value in template.switches.items())
                chosen["template switches"] = f"{switches}, for chats with reasoning"
            role = "system" if template.has_system_role else "user"
            lacking = ["system prompt (before the first user turn's text)"] * (not template.has_system_role)
            lacking += [f"tools (as JSON, in the first {role} turn)"] * (not template.has_tools)
            lacking += ["tool calls (as JSON)"] * template.form.calls_as_text
            lacking += ["reasoning (in <think> tags)"] * template.form.reasoning_inline
            if lacking:
                chosen["in a turn's text"] = f"any {', '.join(lacking)}, for which the template has no field"
        if not self._shapes:
            chosen["chat template"] = "none, so a prompt and its completion are joined as they are"
        return chosen

    def encode(
        self, rows: Sequence[str | bytes | memoryview], are_records: bool
    ) -> list[EncodedRow | BadChat]:
        """Encode rows as `Corpus(chats=True)` gives them, or records as UTF-8. An invalid row gives its error."""
        planned: list[tuple[Sequence[_Item], Chat | None] | BadChat] = []
        for row in rows:
            try:
                planned.append(self._plan(row, are_records))
            except BadChat as error:
                planned.append(error.with_traceback(None))
            except RecursionError:
                planned.append(BadChat("it is nested too deeply"))
        items = [item for row in planned if isinstance(row, tuple) for item in row[0]]
        passages = iter(self._encode_passages([item for item in items if isinstance(item, MaskedText)]))
        plain = iter(self._encode_plain([item for item in items if isinstance(item, str)]))

        def sample(item: _Item) -> Sample:
            return item if isinstance(item, Sample) else next(plain if isinstance(item, str) else passages)

        return [
            EncodedRow(list(map(sample, row[0])), row[1]) if isinstance(row, tuple) else row
            for row in planned
        ]

    def _plan(self, text: str | bytes | memoryview, is_record: bool) -> tuple[Sequence[_Item], Chat | None]:
        row = read_row(text, is_record)
        if isinstance(row, str):
            return [row] if row else [], None
        if isinstance(row, Tokenized):
            if len(row.ids) and not 0 <= row.ids.min() <= row.ids.max() < self.vocab_size:
                raise BadChat(f"its input_ids lie outside the model's {self.vocab_size:,} tokens")
            return [Sample(row.ids.astype(np.uint32), row.mask)] if row.mask.any() else [], None
        self._require_stop_token()
        if isinstance(row, TextPair):
            if not self._shapes or self._is_rendered(row.prompt):
                return [self._without_template(row)], row.chat
            row = row.chat
        return self._plan_chat(row, text) if row.turns else [], row

    def _plan_chat(self, row: Chat, text: str | bytes | memoryview) -> Sequence[_Item]:
        if self._sanitizes and (
            special := self._special.search(text if isinstance(text, str) else str(text, "utf-8"))
        ):
            raise BadChat(f"it holds {special[0]}, which this tokenizer would not encode as a special token")
        shapes = (row.tools and self._shapes.get("tool_use")) or self._shapes.get("default")
        if not shapes:
            raise self._no_template()
        row = shapes.planner.template.fitted(row)
        if self._per_turn and self._max_length and len(row.turns) > LONG_CHAT:
            return self._up_to_limit(shapes.planner, row, self._max_length)
        passages = shapes.passages(row)
        return [shapes.planner.prompt(row)] if self._only_read and not passages else passages

    def _is_rendered(self, prompt: str) -> bool:
        """Tell whether a prompt has been through a template. One that only mentions a special token has not."""
        return prompt.rstrip().endswith(self._openings) or self._special.match(prompt.lstrip()) is not None

    def _require_stop_token(self) -> None:
        if not self.stop_ids:
            raise InputError(f"{self._name} names no token that stops generation. Set its eos_token.")

    def _no_template(self) -> SettingsError:
        return SettingsError(
            f"{self._name} has no chat template. Name its instruct model, or pass chat_template=FILE."
        )

    def _without_template(self, pair: TextPair) -> MaskedText:
        chat = pair.chat
        if chat.columns:
            raise unused_columns(list(chat.columns))
        if chat.tools or chat.turns != [Turn("user", pair.prompt), Turn("assistant", pair.completion)]:
            if not self._shapes:
                raise self._no_template()
            raise BadChat(
                "its prompt has been through a template, so its other columns cannot be added to it; "
                "name them in dataset.ignore"
            )
        bos = "".join(map(self._vocabulary.token_of, self._vocabulary.leading))
        prompt = bos + pair.prompt.removeprefix(bos)
        stops = pair.completion.rstrip().endswith(tuple(self._stop_tokens))
        text = prompt + pair.completion + self._stop_tokens[0] * (not stops)
        return MaskedText(text, [(0 if self._train_on == "all" else len(prompt), len(text))])

    def _up_to_limit(self, planner: Planner, chat: Chat, limit: int) -> list[Sample]:
        """Encode reply after reply, until the prompt of one fills `limit` tokens."""
        samples: list[Sample] = []
        shrinks = any(turn.reasoning or "</think>" in turn.content for turn in chat.turns)
        for at, passage in planner.each_turn(chat):
            samples += self._encode_passages([passage])
            # A prompt may get shorter at the next user turn, when the template drops old reasoning.
            if not samples[-1].mask[:limit].any() and (chat.turns[at - 1].role == "user" or not shrinks):
                break
        return samples + [_PAST_THE_LIMIT] * (len(planner.trained_turns(chat)) - len(samples))

    def _stretches(self, text: str) -> list[Span]:
        """Divide a text that is far too long to keep. Encoded whole, it would take twenty times its size.

        Past `max_length` its tokens are only counted, so it does no harm if one differs at a cut.
        """
        size, edges = max(_STRETCH_CHARS, 16 * (limit := self._max_length or len(text))), [0]
        while len(text) - edges[-1] > size:
            end = edges[-1] + size
            edges.append(space if (space := text.rfind(" ", end - size // 2, end)) > 0 else end)
        if edges[1:] and len(self._vocabulary.encode([text[: edges[1]]]).values) < limit + _STRETCH_MARGIN:
            del edges[1:]
        return list(itertools.pairwise([*edges, len(text)]))

    def _ids(self, texts: list[str]) -> list[Array]:
        if max(map(len, texts), default=0) <= _STRETCH_CHARS:
            return list(map(self._vocabulary.encode(texts).row, range(len(texts))))
        stretches = ((text[a:b] for a, b in self._stretches(text)) for text in texts)
        return [_counted(self._vocabulary.encode([each]).values for each in own) for own in stretches]

    def _encode_passages(self, passages: list[MaskedText]) -> list[Sample]:
        samples: list[Sample] = []
        sizes = itertools.accumulate(len(passage.text) for passage in passages)
        for _, group in itertools.groupby(zip(sizes, passages, strict=True), lambda p: p[0] // _BATCH_CHARS):
            batch = [passage for _, passage in group]
            samples += self._after_prompts(batch) if self._per_turn else self._by_stretches(batch)
        return samples

    def _by_stretches(self, batch: list[MaskedText]) -> list[Sample]:
        if max(len(each.text) for each in batch) <= _STRETCH_CHARS:
            return self._by_spans(batch)

        def sample(passage: MaskedText) -> Sample:
            mask = bytearray()

            def ids(start: int, end: int) -> Array:
                inside = ((a, b) for a, b in passage.spans if a < end and b > start)
                spans = [(max(a, start) - start, min(b, end) - start) for a, b in inside]
                [own] = self._by_spans([MaskedText(passage.text[start:end], spans)])
                mask.extend(own.mask.data)
                return own.ids

            counted = _counted(itertools.starmap(ids, self._stretches(passage.text)))
            return Sample(counted, np.frombuffer(mask, bool))

        return list(map(sample, batch))

    def _by_spans(self, batch: list[MaskedText]) -> list[Sample]:
        ids, mask = self._vocabulary.encode_with_masks([p.text for p in batch], [p.spans for p in batch])
        values = ids.values.astype(np.uint32, copy=False)
        return [Sample(values[a:b], mask[a:b]) for a, b in itertools.pairwise(ids.bounds.tolist())]

    def _after_prompts(self, batch: list[MaskedText]) -> list[Sample]:
        """Train each passage from the first token that differs from its prompt's."""
        prompts = [p.text[: p.spans[0][0]] + p.unused_prompt for p in batch]
        ids, samples = self._ids([*prompts, *(p.text for p in batch)]), []
        for number in range(len(batch)):
            whole = ids[len(batch) + number].astype(np.uint32)
            mask = np.ones(len(whole), bool)
            mask[: shared_length(ids[number], whole)] = False
            samples.append(Sample(whole, mask))
        return samples

    def _encode_plain(self, texts: list[str]) -> list[Sample]:
        if not texts:
            return []
        vocabulary, samples = self._vocabulary, []
        for own in self._ids(texts):
            has_bos = own[: len(vocabulary.leading)].tolist() == vocabulary.leading
            leading, trailing = [] if has_bos else vocabulary.leading, vocabulary.trailing
            if self._eos_after_text and not {*own[-1:].tolist(), *trailing} & {*self.stop_ids}:
                trailing = [*trailing, self.eos_id]
            whole = np.concatenate([np.asarray(part, np.uint32) for part in (leading, own, trailing)])
            samples.append(Sample(whole, np.ones(len(whole), bool)))
        return samples

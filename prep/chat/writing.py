"""The later phases of `sft` and `samples`: they write the stored samples in a trainer's layout, and count them."""

import functools
import gc
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.chat.blending import Blend, Select
from prep.chat.encoder import ChatEncoder
from prep.chat.layouts import FORMATS, ChatShard, RowBatch, draft_content, draft_files, unpack
from prep.chat.rendering import DRAFT_ROWS, Renderer
from prep.chat.report import FILL_PERCENTS, SHARE_PERCENTS, refuse_lost_tokens
from prep.chat.sample_parts import SamplePart
from prep.chat.splits import PLACE, Holdout, best_fit, draft_order, places_in, shards_of, tokens_at
from prep.chat.trainers import DATA, TEMPLATE, TRAINERS
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.memory import release_memory
from prep.core.progress import Progress
from prep.engine.manifest import FileEntry
from prep.engine.parts import PartWriter, StoredBatch, read_part
from prep.engine.phases import Map, Outcome, Unit
from prep.engine.stage import Stage

log = logging.getLogger(__name__)

_MAX_WRITERS = 8
"""Each holds a shard's tokens in memory."""
_SHUFFLED_SAMPLES = 64
"""Shuffled samples are written in Arrow batches of this size, so it shapes the bytes."""
_SHOWN_SAMPLES = {"train": 4, "val": 1, "draft": 5}
_SHOWN_RUNS, _SHOWN_TOKENS, _SHOWN_DRAFT_TOKENS = 12, 60, 300
_TOTALS = "samples", "tokens", "trained_tokens"
_PLACES = "shards"
"""The unit that divides the samples into shards, and its part."""


@dataclass(frozen=True)
class ShardWriter:
    """Writes the output of `sft`. One unit assigns the samples to shards, and then each shard is a unit."""

    renderer: Renderer
    trainer: str
    pack: bool
    val_chats: int
    may_lose_tokens: bool
    """Whether the user has decided what happens to long samples."""
    weights: Mapping[str, float | None]
    """That of each named source, in order."""
    seed: int

    @functools.cached_property
    def _parts(self) -> list[SamplePart]:
        return self.renderer.parts()

    def assigning(self) -> Map[None]:
        self.renderer.pool.close(keep_local=True)
        tally, limit = self.renderer.tally(), self.renderer.rules.max_length
        counts = tally.counts
        untrained = counts["cut_to_nothing"] + counts["untrained"]
        tally.require_samples(
            {
                "rows have no assistant turn to train on": counts["without_turn"],
                f"samples are longer than max_length={limit:,} (raise it, or set too_long=cut)": counts[
                    "dropped"
                ],
                f"samples have no token to train on within max_length={limit:,}": untrained,
            }
        )
        for name, weight in self.weights.items():
            if weight and not (own := tally.sources.get(name, Counter()))["samples"]:
                found = ", ".join(f"{count:,} {what}" for what, count in own.items() if count) or "none"
                raise InputError(
                    f"sources.{name} gives no sample, and so cannot have its weight. Its rows: {found}."
                )
        if not self.may_lose_tokens:
            refuse_lost_tokens(_ascending(tally.lost), counts["trained"], counts["dropped"], limit)
        return Map(lambda: [Unit(_PLACES, None)], self._assign, total=1, label="Dividing")

    def _assign(self, stage: Stage, _: None) -> dict[str, Any]:
        parts, encoder = self._parts, self.renderer.pool.local
        max_length, blend = self.renderer.rules.max_length, self._blend()
        splits: dict[str, Select] = {"train": functools.partial(places_in, parts)}
        holdout, left_out = None, 0
        if self.val_chats:  # chosen among the blend's chats, so that it has about the same shares
            among = blend.weighted(splits["train"]) if blend else splits["train"]
            holdout = Holdout(parts, self.val_chats, among)
            splits = {"train": holdout.train, "val": blend.labelled(holdout.val) if blend else holdout.val}
        if blend:
            whole, splits["train"] = splits["train"], blend.weighted(splits["train"])
            left_out = sum(len(whole(n)) - len(splits["train"](n)) for n in range(len(parts)))
        part, previews, openings = PartWriter(stage, _PLACES), list[dict[str, Any]](), 0
        for split, select in splits.items():
            shards = blend.shards(select, max_length) if blend else shards_of(select, len(parts), max_length)
            for number, places in enumerate(shards):
                part.add([split, number], places=places)
                openings += int(np.count_nonzero(places["context"]))
                for first in range(0 if number else min(len(places), _SHOWN_SAMPLES[split])):
                    tokens = tokens_at(parts, places[first : first + 1])
                    previews.append({"split": split, "tokens": len(tokens), "spans": _spans(tokens, encoder)})
            if holdout and not (previews and (split == "val" or self._has_every_source(select))):
                where = "in a source " * bool(previews)
                raise InputError(
                    f"val_samples={self.val_chats:,} leaves nothing {where}for train: val takes {len(holdout.chats):,} "
                    "distinct chats, and every other shares a reply with one of them. Lower it."
                )
        part.close()
        return {
            **({"over_weight": left_out} if blend else {}),
            "val_openings": openings,
            "choices": encoder.choices(),
            "vocabulary": {
                "vocab_size": encoder.vocab_size,
                "eos_id": encoder.eos_id,
                "pad_id": encoder.pad_id,
            },
            "first_samples": previews,
        }

    def _has_every_source(self, select: Select) -> bool:
        """Tell whether each source that has a weight has samples among these."""
        numbers = range(len(self._parts) if any(self.weights.values()) else 0)
        found = {source for number in numbers for source in np.unique(select(number)["source"]).tolist()}
        return len(found) == sum(map(bool, self.weights.values()))

    def _blend(self) -> Blend | None:
        if not self.weights:
            return None
        counts, weights = self.renderer.tally().sources, list(filter(None, self.weights.values()))
        samples = [counts[name]["samples"] if name in counts else 0 for name in self.weights]
        return Blend(self._parts, samples, weights or None, self.seed)

    def writing(self) -> Map[StoredBatch]:
        self.renderer.pool.close()  # the shards need the tokenizer's memory
        gc.collect()
        release_memory()
        stage = self.renderer.stage
        [entry] = (entry for entry in stage.unit_files if entry.path == _PLACES)
        units = [Unit("{}/{}".format(*shard.data), shard) for shard in read_part(stage, entry)]
        return Map(lambda: units, self._write, total=len(units), threads=_MAX_WRITERS, label="Writing")

    def _write(self, stage: Stage, shard: StoredBatch) -> dict[str, Any]:
        """Write one shard, and return its counts and its histograms."""
        (split, number), places = shard.data, shard.array("places", PLACE).read()
        lengths, trained = (places[name].astype(np.int64) for name in ("length", "trained"))
        sizes, max_length = lengths.tolist(), self.renderer.rules.max_length
        rows = best_fit(sizes, max_length) if self.pack else [[each] for each in range(len(sizes))]
        counts = {
            "samples": len(sizes),
            "tokens": sum(sizes),
            "trained_tokens": int(trained.sum()),
            "rows": len(rows),
        }
        vocab_size = stage.unit_results[_PLACES]["vocabulary"]["vocab_size"]
        names = list(self.weights)
        sources = [names[source] for source in places["source"].tolist()] if names else []
        whole = ChatShard(tokens_at(self._parts, places), lengths, rows, self.pack, vocab_size, sources)
        files = zip(TRAINERS[self.trainer].shard_files, FORMATS[self.trainer].contents, strict=True)
        for at, (pattern, content) in enumerate(files):
            _write(
                stage, f"{split}/{pattern.format(f'{number:05d}')}", content(whole), None if at else counts
            )
        release_memory()
        row_lengths = np.array([sum(sizes[each] for each in row) for row in rows])
        by_source = [np.bincount(places["source"], each, len(names)) for each in (None, lengths, trained)]
        return counts | {
            "by_source": np.array(by_source, np.int64).T.tolist(),
            "lengths": np.bincount(np.frexp(lengths)[1] - 1, minlength=32).tolist(),
            "trained_share": np.histogram(100 * trained // lengths, SHARE_PERCENTS)[0].tolist(),
            "fill": np.histogram(100 * row_lengths // max_length, FILL_PERCENTS)[0].tolist(),
        }

    def outcome(self, template: str | None) -> Outcome:
        """Write the small files, among them the template that replaced the model's, and add up the shards."""
        stage, tally = self.renderer.stage, self.renderer.tally()
        files, splits = list[FileEntry](), dict[str, Any]()
        sources: dict[str, Any] = {
            name: {"rendered": dict(tally.sources.get(name, {}))} for name in self.weights
        }
        for split in ("train", "val")[: 1 + bool(self.val_chats)]:
            shards = [entry for entry in stage.unit_files if entry.path.startswith(f"{split}/")]
            small = zip(
                TRAINERS[self.trainer].folder_files,
                FORMATS[self.trainer].folder_contents(shards),
                strict=True,
            )
            files += [*shards, *(_write(stage, f"{split}/{name}", [content]) for name, content in small)]
            results = [result for key, result in stage.unit_results.items() if key.startswith(f"{split}/")]
            splits[split] = {
                name: np.sum([each[name] for each in results], 0).tolist() for name in results[0]
            }
            splits[split]["lengths"] = np.trim_zeros(splits[split]["lengths"], "b")
            for own, counts in zip(sources.values(), splits[split].pop("by_source"), strict=False):
                own[split] = dict(zip(_TOTALS, counts, strict=True))
        if template is not None:
            files.append(_write(stage, TEMPLATE, [template.encode()]))
        stats = {name: sum(each[name] for each in splits.values()) for name in _TOTALS}
        unwritten = (
            tally.counts["samples"] - stats["samples"] - stage.unit_results[_PLACES].get("over_weight", 0)
        )
        stats |= {"splits": splits, "val_copies": unwritten} | ({"sources": sources} if sources else {})
        stats |= {
            name: tally.counts[name]
            for name in ("dropped", "cut", "cut_to_nothing", "untrained", "per_turn", "chosen")
        }
        stats |= {"lost_tokens": _ascending(tally.lost), **tally.stats()}
        return Outcome(files, stats | stage.unit_results[_PLACES])


def writing_draft(renderer: Renderer) -> Map[None]:
    """Return the phase that writes the output of `samples`: one saved dataset, shuffled or in source order.

    It is one unit, because the dataset's fingerprint is the sha256 of its whole file.
    """
    renderer.pool.close(keep_local=True)
    rules, tally = renderer.rules, renderer.tally()
    dropped = tally.counts["cut_to_nothing"] + tally.counts["untrained"]
    tally.require_samples(
        {
            "rows have no assistant turn": tally.counts["without_turn"],
            f"turns have no token to train on within max_length={rules.max_length:,}": dropped,
        }
    )
    count = min(tally.counts["samples"], rules.max_samples or tally.counts["samples"])

    def write(stage: Stage, _: None) -> dict[str, Any]:
        return _write_draft(renderer, count, {"dropped": dropped, **tally.stats()})

    return Map(lambda: [Unit(DATA, None)], write, total=1, label="Saving")


def draft_outcome(renderer: Renderer) -> Outcome:
    stats = renderer.stage.unit_results[DATA]
    if stats["samples"] < (renderer.rules.max_samples or 0):
        log.warning("The source gives %s samples, fewer than max_samples.", f"{stats['samples']:,}")
    return Outcome([entry for entry in renderer.stage.unit_files if entry.sha256], stats)


def _write_draft(renderer: Renderer, count: int, rows: dict[str, Any]) -> dict[str, Any]:
    """Write the first `count` samples, and return their figures along with those of the `rows`."""
    stage, rules, parts = renderer.stage, renderer.rules, renderer.parts()
    encoder, shuffles = renderer.pool.local, rules.seed is not None
    totals, lengths, previews = Counter[str](), Counter[int](), list[list[str]]()
    trained_ids = np.zeros(encoder.vocab_size, np.int64)

    def batches(samples: Iterator[tuple[Array, bool]]) -> Iterator[RowBatch]:
        own = (size for part in parts for table in part.tables() for size in _row_groups(table))
        for size in itertools.repeat(_SHUFFLED_SAMPLES) if shuffles else own:
            if not (taken := list(itertools.islice(samples, size))):
                return
            batch = RowBatch.of([tokens for tokens, _ in taken])
            totals.update(tokens=len(batch.ids), truncated=sum(cut for _, cut in taken))
            lengths.update((np.frexp(batch.lengths)[1] - 1).tolist())
            np.add.at(trained_ids, batch.ids[batch.mask], 1)
            if not previews:
                previews.extend(_reply(tokens, encoder) for tokens, _ in taken[: _SHOWN_SAMPLES["draft"]])
            yield batch
            progress.advance(len(taken))

    ordered = draft_order(parts, stage.folder if shuffles else None)
    with Progress("Writing", count, "samples") as progress, closing(ordered):
        data = _write(stage, DATA, draft_content(batches(itertools.islice(ordered, count))))
    small = draft_files(data.sha256, {token: n for token, n in enumerate(trained_ids.tolist()) if n})
    for name, content in small.items():
        _write(stage, name, [content])
    return {
        "samples": count,
        "tokens": totals["tokens"],
        "learnt_tokens": int(trained_ids.sum()),
        "truncated": totals["truncated"],
        **rows,
        "choices": encoder.choices(),
        "generation_stop_ids": encoder.generation_stop_ids,
        "lengths": [lengths[power] for power in range(max(lengths) + 1)],
        "first_samples": previews,
    }


def _row_groups(table: Array) -> list[int]:
    """Count the samples of each DRAFT_ROWS rows of a batch that have any."""
    return list(filter(None, np.bincount(table["row"] // DRAFT_ROWS).tolist()))


def _write(
    stage: Stage, name: str, content: Iterable[bytes], info: dict[str, Any] | None = None
) -> FileEntry:
    file = stage.create(name)
    for data in content:
        file.write(data)
    return stage.keep(file, info)


def _ascending(lost: dict[str, int]) -> dict[str, int]:
    return {length: lost[length] for length in sorted(lost, key=int)}


def _spans(tokens: Array, encoder: ChatEncoder) -> list[tuple[str, bool]]:
    """Decode a sample as runs of text, each with whether it is trained on.

    Long runs are shortened in the middle, since the places where the mask changes are what people check.
    """
    ids, mask = unpack(tokens)
    spans = []
    for start, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(ids)]):
        run = ids[start:end].tolist()
        ends = [run] if len(run) <= 2 * _SHOWN_TOKENS else [run[:_SHOWN_TOKENS], run[-_SHOWN_TOKENS:]]
        spans.append((" … ".join(map(encoder.decode, ends)), bool(mask[start])))
    if len(spans) > _SHOWN_RUNS:
        spans[_SHOWN_RUNS // 2 : -_SHOWN_RUNS // 2] = [("\n… more turns …\n", False)]
    return spans


def _reply(tokens: Array, encoder: ChatEncoder) -> list[str]:
    """Decode the end of a sample's context and the start of the part that is trained on."""
    (ids, mask), shown = (each.tolist() for each in unpack(tokens)), _SHOWN_DRAFT_TOKENS
    start = mask.index(True)
    context = "… " * (start > shown) + encoder.decode(ids[max(0, start - shown) : start])
    end = min([*mask, False].index(False, start), start + shown)
    return [context, encoder.decode(ids[start:end]) + " …" * (len(ids) > end)]

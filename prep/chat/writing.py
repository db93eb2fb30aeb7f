"""The last step: chooses val, packs each shard, writes it in the trainer's layout, and gathers the figures."""

import functools
import gc
import itertools
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.chat.encoder import ChatEncoder
from prep.chat.layouts import FORMATS, ChatShard, unpack
from prep.chat.rendering import LOST, Chunks, Part, Totals
from prep.chat.report import FILL_PERCENTS, SHARE_PERCENTS, refuse_lost_tokens
from prep.chat.splits import ChatSplit, Holdout, best_fit, everything
from prep.chat.trainers import SPLITS, TEMPLATE, TRAINERS
from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.core.progress import Progress
from prep.core.ragged import bounds_of
from prep.core.threads import ordered_map
from prep.engine.manifest import FileEntry
from prep.engine.plan import Outcome
from prep.engine.spill.arrays import release_memory
from prep.engine.stage import Stage

_MAX_WRITERS = 8
"""Each holds a shard's tokens in memory."""
_SHOWN_SAMPLES = {"train": 4, "val": 1}
_SHOWN_RUNS, _SHOWN_TOKENS = 12, 60


@dataclass(frozen=True)
class Output:
    trainer: str
    max_length: int
    pack: bool
    val_chats: int
    may_lose_tokens: bool
    """Whether the user has decided what happens to long samples."""
    template: str | None
    """The text of the template that replaced the model's."""


def write_output(stage: Stage, chunks: Chunks, output: Output) -> Outcome:
    """Write the samples of all parts as train and val. Shards that an earlier attempt finished are kept."""
    chunks.encoders.close()
    stage.remove_stale_files()
    parts = [Part(stage, entry) for entry in stage.unit_files]
    totals, samples = chunks.totals(parts), sum(len(part.samples()) for part in parts)
    if not samples:
        raise InputError(_no_samples_message(totals, output.max_length))
    counts = totals.counts
    lost = {
        str(1 << int(name.removeprefix(LOST))): count
        for name, count in counts.items()
        if name.startswith(LOST)
    }
    lost = dict(sorted(lost.items(), key=lambda each: int(each[0])))
    splits = [ChatSplit("train", parts, lambda number: everything(parts[number]), output.max_length)]
    if not output.may_lose_tokens:
        refuse_lost_tokens(lost, splits[0].trained_tokens, counts["dropped"], output.max_length)
    if output.val_chats:
        holdout = Holdout(parts, output.val_chats)
        splits = [ChatSplit(name, parts, getattr(holdout, name), output.max_length) for name in SPLITS]
        if not splits[0].tokens:
            raise InputError(
                f"val_samples={output.val_chats:,} leaves nothing for train: val takes {len(holdout.chats):,} "
                "distinct chats, and every other shares a reply with one of them. Lower it."
            )
    encoder, files, figures = chunks.encoders.local, list[FileEntry](), {}
    vocabulary = {"vocab_size": encoder.vocab_size, "eos_id": encoder.eos_id, "pad_id": encoder.pad_id}
    previews = [each for split in splits for each in _previews(split, encoder)]
    del encoder, chunks.encoders.local  # the shards need its memory
    gc.collect()
    release_memory()
    with Progress("Writing", sum(split.tokens for split in splits), "tokens") as progress:
        for split in splits:
            entries, figures[split.name] = _write_split(
                stage, split, output, vocabulary["vocab_size"], progress
            )
            files += entries
    if output.template is not None:
        file = stage.create(TEMPLATE)
        file.write(output.template.encode())
        files.append(stage.keep(file))
    stats = {
        **{
            name: sum(each[name] for each in figures.values())
            for name in ("samples", "tokens", "trained_tokens")
        },
        "splits": figures,
        "val_copies": samples - sum(each["samples"] for each in figures.values()),
        "val_openings": splits[-1].with_context,
        **{
            name: counts[name]
            for name in ("dropped", "cut", "cut_to_nothing", "untrained", "per_turn", "chosen")
        },
        "lost_tokens": lost,
        "rows": {
            "read": counts["read"],
            "without_turn": counts["without_turn"],
            **totals.reading.unwritten(),
        },
        "bad_rows": totals.reading.bad_rows,
        "choices": totals.choices,
        "vocabulary": vocabulary,
        "first_samples": previews,
    }
    return Outcome(files, stats)


def _no_samples_message(totals: Totals, max_length: int) -> str:
    counts = totals.counts
    reasons = {
        "rows have no assistant turn to train on": counts["without_turn"],
        f"samples are longer than max_length={max_length:,} (raise it, or set too_long=cut)": counts[
            "dropped"
        ],
        f"samples have no token to train on within max_length={max_length:,}": counts["cut_to_nothing"]
        + counts["untrained"],
        **{f"rows are {what}": count for what, count in totals.reading.unwritten().items()},
    }
    found = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
    return f"The source gives no sample: {found or 'it has no rows'}."


def _write_split(
    stage: Stage, split: ChatSplit, output: Output, vocab_size: int, progress: Progress
) -> tuple[list[FileEntry], dict[str, Any]]:
    files, counts, histograms = list[FileEntry](), Counter[str](), dict[str, Array]()
    write = functools.partial(_write_shard, stage, split, output, vocab_size)
    with closing(ordered_map(write, range(split.shards), min(stage.job.workers, _MAX_WRITERS))) as shards:
        for entries, shard_counts, shard_histograms in shards:
            files += entries
            counts.update(shard_counts)
            histograms = {name: each + histograms.get(name, 0) for name, each in shard_histograms.items()}
            progress.advance(shard_counts["tokens"])
            release_memory()
    contents = FORMATS[output.trainer].folder_contents(files)
    for name, content in zip(TRAINERS[output.trainer].folder_files, contents, strict=True):
        file = stage.create(f"{split.name}/{name}")
        file.write(content)
        files.append(stage.keep(file))
    histograms["lengths"] = np.trim_zeros(histograms["lengths"], "b")
    return files, {**counts, **{name: each.tolist() for name, each in histograms.items()}}


def _write_shard(
    stage: Stage, split: ChatSplit, output: Output, vocab_size: int, number: int
) -> tuple[list[FileEntry], dict[str, int], dict[str, Array]]:
    """Write one shard, and return its files, its counts and its histograms."""
    samples = split.samples_of(number)
    lengths, trained = (samples[name].astype(np.int64) for name in ("length", "trained"))
    sizes = lengths.tolist()
    rows = best_fit(sizes, output.max_length) if output.pack else [[each] for each in range(len(sizes))]
    counts = {
        "samples": len(sizes),
        "tokens": sum(sizes),
        "trained_tokens": int(trained.sum()),
        "rows": len(rows),
    }
    shard, entries = None, list[FileEntry]()
    for pattern, content in zip(
        TRAINERS[output.trainer].shard_files, FORMATS[output.trainer].contents, strict=True
    ):
        name = f"{split.name}/{pattern.format(f'{number:05d}')}"
        if not (entry := stage.finished(name)):
            shard = shard or ChatShard(
                split.tokens_of(number, counts["tokens"]), lengths, rows, output.pack, vocab_size
            )
            file = stage.create(name)
            for data in content(shard):
                file.write(data)
            entry = stage.keep(file, None if entries else counts)
        entries.append(entry)
    row_lengths = np.array([sum(sizes[each] for each in row) for row in rows])
    histograms = {
        "lengths": np.bincount(np.frexp(lengths)[1] - 1, minlength=32),
        "trained_share": np.histogram(100 * trained // lengths, SHARE_PERCENTS)[0],
        "fill": np.histogram(100 * row_lengths // output.max_length, FILL_PERCENTS)[0],
    }
    return entries, counts, histograms


def _previews(split: ChatSplit, encoder: ChatEncoder) -> list[dict[str, Any]]:
    """Decode a split's first samples as runs of text, each with whether it is trained on."""
    offsets = bounds_of(split.samples_of(0)["length"][: _SHOWN_SAMPLES[split.name]]).tolist()
    tokens = split.tokens_of(0, offsets[-1])
    return [
        {"split": split.name, "tokens": end - start, "spans": _spans(tokens[start:end], encoder)}
        for start, end in itertools.pairwise(offsets)
    ]


def _spans(tokens: Array, encoder: ChatEncoder) -> list[tuple[str, bool]]:
    """Shorten long runs in the middle, since the places where the mask changes are what people check."""
    ids, mask = unpack(tokens)
    spans = []
    for start, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(ids)]):
        run = ids[start:end].tolist()
        ends = [run] if len(run) <= 2 * _SHOWN_TOKENS else [run[:_SHOWN_TOKENS], run[-_SHOWN_TOKENS:]]
        spans.append((" … ".join(map(encoder.decode, ends)), bool(mask[start])))
    if len(spans) > _SHOWN_RUNS:
        spans[_SHOWN_RUNS // 2 : -_SHOWN_RUNS // 2] = [("\n… more turns …\n", False)]
    return spans

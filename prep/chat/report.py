"""The summaries, warnings and reports of the tasks `sft` and `samples`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prep.chat.trainers import TRAINERS, Written
from prep.core.console import short_path
from prep.core.errors import InputError
from prep.core.headlines import Headline
from prep.core.quantities import count_of
from prep.core.sections import Bars, Cell, Figures, Passage, Passages, Section, Table, doubling_bars
from prep.engine.manifest import Manifest
from prep.text.report import bad_rows, rows_figure, source_figures, source_warnings

SHARE_PERCENTS = tuple(range(0, 101, 10))
FILL_PERCENTS = (0, 25, 50, 75, 90, 95, 98, 99, 100)
"""The edges of the histograms' bins."""
_MANY = 0.05
_MAY_BE_LOST = 0.01
_FEW_VAL_TOKENS = 1000


def figures(manifest: Manifest) -> Figures:
    stats, settings = manifest.stats, manifest.settings
    found = {name: _split_figure(split, settings) for name, split in stats["splits"].items()}
    if stats["val_copies"]:
        found["val"] += f"; left out {count_of(stats['val_copies'], 'sample')} for sharing a reply with it"
    if openings := stats.get("val_openings"):
        found["val"] += (
            f"; {openings:,} samples open as many in train do, and that opening is not in their loss"
        )
    for name, own in stats.get("sources", {}).items():
        train = own["train"]
        found[f"source {name}"] = (
            f"{train['samples']:,} of its {own['rendered'].get('samples', 0):,} samples in train, "
            f"{train['tokens'] / stats['splits']['train']['tokens']:.1%} of the tokens"
        )
    if over := stats.get("over_weight"):
        found["weights"] = f"left out {count_of(over, 'sample')} to keep the shares, since none is repeated"
    if chosen := stats.get("chosen"):
        found["preference pairs"] = f"{chosen:,}, of which the `rejected` side is left out"
    too_long = f"{stats['dropped']:,} dropped"
    if settings["too_long"] == "cut":
        too_long = (
            f"{stats['cut']:,} cut, {stats['cut_to_nothing']:,} dropped since no trained token was left"
        )
    found["too long"] = f"{too_long} (max_length={settings['max_length']})"
    if stats["untrained"]:
        found["left out"] = f"{count_of(stats['untrained'], 'sample')} with no token to train on"
    if stats["per_turn"]:
        found["per turn"] = (
            f"{count_of(stats['per_turn'], 'chat')} became one sample per turn, since the template rewrites "
            "earlier turns or gives them no stop token"
        )
    written = Written(
        manifest.url or short_path(manifest.folder),
        "val" in stats["splits"],
        settings["max_length"],
        settings["chat_template"] is not None,
        stats.get("keeps_samples_apart") is not False,
        **stats["vocabulary"],
    )
    if settings["pack"] and stats.get("keeps_samples_apart", True) is None:
        found["model"] = "it has no config.json; packed rows suit only a model of plain attention layers"
    found |= {"rows": rows_figure(stats)} | source_figures(stats) | stats["choices"]
    return found | TRAINERS[settings["trainer"]].settings(written)


def _split_figure(split: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    share = split["trained_tokens"] / split["tokens"]
    text = (
        f"{count_of(split['samples'], 'sample')}, {split['tokens']:,} tokens, {share:.1%} of them trained on"
    )
    fill = split["tokens"] / (split["rows"] * settings["max_length"])
    return text + f", in {count_of(split['rows'], 'row')}, {fill:.1%} full" * bool(settings["pack"])


def refuse_lost_tokens(lost: Mapping[str, int], kept: int, samples: int, max_length: int) -> None:
    """Raise if dropped samples hold too many of the trained tokens. `lost` has them by the length that holds them."""
    left = total = sum(lost.values())
    if total <= (allowed := _MAY_BE_LOST * (total + kept)):
        return
    enough = next(length for length, count in lost.items() if (left := left - count) <= allowed)
    raise InputError(
        f"The default max_length of {max_length:,} would drop {count_of(samples, 'sample')}, with "
        f"{total / (total + kept):.1%} of the trained tokens.\n"
        f"Pass max_length={enough} to keep at least 99%, max_length={max_length} to drop them, or too_long=cut."
    )


def warnings(manifest: Manifest) -> Iterator[str]:
    stats = manifest.stats
    yield from source_warnings(manifest)
    lost = stats["dropped"] + stats["cut_to_nothing"]
    if lost > _MANY * (
        offered := lost + stats["samples"] + stats["val_copies"] + stats.get("over_weight", 0)
    ):
        yield f"{lost:,} of {offered:,} samples were dropped as too long. Raise max_length to keep them."
    if cut := stats["cut"]:
        yield f"max_length cut {count_of(cut, 'sample')}. A reply that is cut does not teach the model to stop."
    if (untrained := stats["rows"]["without_turn"]) > _MANY * stats["rows"]["read"]:
        yield f"{untrained:,} of {stats['rows']['read']:,} rows have no turn to train on."
    if (val := stats["splits"].get("val")) and val["trained_tokens"] < _FEW_VAL_TOKENS:
        yield f"val has only {count_of(val['trained_tokens'], 'trained token')}, so its loss will be noisy."


def distributions(manifest: Manifest) -> list[Bars]:
    """Return the histograms of train."""
    train = manifest.stats["splits"]["train"]
    found = [
        doubling_bars("Sample lengths", train["lengths"], "tokens", "samples"),
        Bars(
            "Trained share",
            _ranges(SHARE_PERCENTS),
            train["trained_share"],
            "of a sample's tokens",
            "samples",
        ),
    ]
    fill = Bars("Fill", _ranges(FILL_PERCENTS), train["fill"], "of max_length", "rows")
    return found + [fill] * manifest.settings["pack"]


def _ranges(edges: Sequence[int]) -> list[str]:
    return [f"{low}–{high}%" for low, high in itertools.pairwise(edges)]


def first_samples(manifest: Manifest) -> list[Passage]:
    return [
        Passage(f"{each['split']}, {each['tokens']:,} tokens", [(text, on) for text, on in each["spans"]])
        for each in manifest.stats["first_samples"]
    ]


def sections(manifest: Manifest) -> list[Section]:
    note = "The highlighted tokens are trained on. Long turns are shortened in the middle."
    passages = Passages("First samples", first_samples(manifest), note)
    return [passages, *_sources(manifest.stats), *distributions(manifest), *bad_rows(manifest.stats)]


def _sources(stats: Mapping[str, Any]) -> list[Table]:
    """Return every count by source, with a column for each."""
    sources, rows = stats.get("sources", {}), list[list[Cell]]()
    labels = {"read": "rows read", "empty": "empty rows", "filtered": "filtered rows", "bad": "bad rows"}
    labels |= {"without_turn": "rows without a turn to train on", "dropped": "samples dropped as too long"}
    labels |= {"cut_to_nothing": "samples cut to nothing", "untrained": "samples with no token to train on"}
    for count, label in (labels | {"cut": "samples cut", "samples": "samples", "tokens": "tokens"}).items():
        rows.append([label, *(own["rendered"].get(count, 0) for own in sources.values())])
    for split, count in itertools.product(stats["splits"], ("samples", "tokens", "trained_tokens")):
        rows.append(
            [f"{count.replace('_', ' ')} in {split}", *(own[split][count] for own in sources.values())]
        )
    return [Table("Sources", ["", *sources], [row for row in rows if any(row[1:])])] if sources else []


def headlines(manifest: Manifest) -> Iterator[Headline]:
    stats, settings, train = manifest.stats, manifest.settings, manifest.stats["splits"]["train"]
    yield Headline("train samples", train["samples"])
    yield Headline("train tokens", train["tokens"])
    yield Headline("trained on", train["trained_tokens"] / train["tokens"], "%")
    yield Headline(
        "samples too long", sum(stats.get(each, 0) for each in ("dropped", "cut", "cut_to_nothing"))
    )
    if settings["pack"]:
        yield Headline("row fill", train["tokens"] / (train["rows"] * settings["max_length"]), "%")
    for name, own in stats.get("sources", {}).items():
        yield Headline(name, own["train"]["tokens"], "tokens", "train")


def samples_headlines(manifest: Manifest) -> Iterator[Headline]:
    stats = manifest.stats
    yield from (Headline(name, stats[name]) for name in ("samples", "tokens"))
    yield Headline("trained on", stats["learnt_tokens"] / max(1, stats["tokens"]), "%")
    yield Headline("samples too long", stats["truncated"] + stats["dropped"])


def samples_figures(manifest: Manifest) -> Figures:
    stats = manifest.stats
    return {
        "samples": f"{stats['samples']:,}",
        "tokens": f"{stats['tokens']:,}, of which {stats['learnt_tokens']:,} are trained on",
        "at max_length": f"{stats['truncated']:,} cut short, {stats['dropped']:,} dropped",
        "rows": rows_figure(stats),
        **stats.get("choices", {}),
    }


def samples_sections(manifest: Manifest) -> list[Section]:
    stats = manifest.stats
    passages = [
        Passage(f"sample {number}", [(context, False), (trained, True)])
        for number, (context, trained) in enumerate(stats["first_samples"])
    ]
    return [
        Passages("First samples", passages, "The highlighted tokens are trained on: their loss mask is 1."),
        doubling_bars("Sample lengths", stats["lengths"], "tokens", "samples"),
        *bad_rows(stats),
    ]

"""The summary figures and report sections of a token artifact."""

import itertools
import os
from collections.abc import Iterator

from prep.core.headlines import Headline
from prep.core.quantities import count_of
from prep.core.sections import Bars, Figures, Passage, Passages, Section, Table, doubling_bars
from prep.engine.manifest import Manifest
from prep.text.report import bad_rows, rows_figure, source_figures
from prep.tokens.stats import (
    CommonTokens,
    MixInputStats,
    SplitStats,
    TokenizerRecord,
    TokenStats,
    mix_stats,
    token_stats,
    tokenize_stats,
)


def figures(manifest: Manifest) -> Figures:
    stats = token_stats(manifest)
    found = {"train": _size(stats["train"]), "val": _size(stats["val"])}
    found["format"] = f"{stats['format']}, {stats['dtype']} ids of {stats['tokenizer']['name']}"
    found["delimiter"] = _delimiter(TokenizerRecord.from_stats(stats))
    if unknown := stats["commonest"].get("unknown"):
        found["unknown tokens"] = f"{unknown / stats['commonest']['counted']:.2%} of train"
    return found | (_mix_figures(manifest) if "inputs" in stats else _tokenize_figures(manifest))


def headlines(manifest: Manifest) -> Iterator[Headline]:
    stats = manifest.stats
    yield from (Headline(f"{split} tokens", stats[split]["tokens"]) for split in ("train", "val"))
    if "inputs" not in stats:
        yield Headline("bytes per token", stats["bytes_per_token"])
        return
    inputs = mix_stats(manifest)["inputs"]
    yield Headline("most epochs", max(each["epochs"] for each in inputs))
    if manifest.settings["dedup"]:
        yield Headline("duplicates", sum(each["duplicates"] for each in inputs))
    for number, each in enumerate(inputs if len(inputs) > 1 else (), 1):
        yield Headline(f"input {number}", each["tokens"], "tokens", "train")


def _tokenize_figures(manifest: Manifest) -> Figures:
    stats = tokenize_stats(manifest)
    found = source_figures(stats) | {"rows": rows_figure(stats)}
    if val := stats.get("val_dataset"):
        found |= {f"val {name}": value for name, value in source_figures(val).items()}
        found["val rows"] = rows_figure(val)
    if "copies" in stats:
        found |= _left_out(stats["copies"]["of_val"])
    return found | {
        "bytes per token": f"{stats['bytes_per_token']:.2f}",
        "engine": stats["engine"] + (f" ({why})" if (why := stats.get("engine_reason")) else ""),
    }


def _left_out(count: int) -> Figures:
    return {"left out of train": f"{count_of(count, 'copy', 'copies')} of val's documents"} if count else {}


def _delimiter(record: TokenizerRecord) -> str:
    eot = f"{record.eot_text!r} (id {record.eot})" if record.eot_text else f"id {record.eot}"
    return eot if record.bos is None else f"{eot}, and id {record.bos} as the BOS"


def _mix_figures(manifest: Manifest) -> Figures:
    stats, settings, found = mix_stats(manifest), manifest.settings, {}
    for number, each in enumerate(stats["inputs"], 1):
        share = each["tokens"] / stats["train"]["tokens"]
        found[f"input {number}"] = (
            f"{share:.1%}, {each['epochs']:.2f} epochs of {os.path.basename(each['path'])}"
        )
        if settings["val"] == "each":
            found[f"input {number}"] += f", {each['val_tokens']:,} val tokens"
    found |= _left_out(sum(each.get("held_out", 0) for each in stats["inputs"]))
    if settings["dedup"]:
        found["duplicates"] = f"{sum(each['duplicates'] for each in stats['inputs']):,} removed"
    if random := settings["sample"] == "random":
        found["sample"] = f"random, with seed {settings['seed']}"
    if settings["tokens"] and (ends := [each["end"] for each in stats["inputs"] if "end" in each]):
        order = f"sample=random seed={settings['seed']}" if random else "sample=first"
        found["to continue"] = f"skip_tokens={','.join(map(str, ends))} {order}"
    return found


def sections(manifest: Manifest) -> list[Section]:
    stats = token_stats(manifest)
    found: list[Section] = [_inputs(mix_stats(manifest)["inputs"])] if "inputs" in stats else []
    found += [_lengths(stats), _commonest(stats["commonest"])]
    passages = [
        Passage(
            f"{split}, document {number}", [(document["text"] + ("" if document["whole"] else " …"), False)]
        )
        for split in ("train", "val")
        for number, document in enumerate(stats["first_documents"][split])
    ]
    found.append(Passages("First documents", passages, "Decoded from the written files."))
    return [*found, *bad_rows(stats)]


def _inputs(inputs: list[MixInputStats]) -> Table:
    columns = ["path", "tokens", "epochs", "documents", "val tokens", "duplicates", "copies of val"]
    rows = [
        (
            e["path"],
            e["tokens"],
            round(e["epochs"], 3),
            e["documents"],
            e["val_tokens"],
            e["duplicates"],
            e.get("held_out", 0),
        )
        for e in inputs
    ]
    return Table("Taken from each input", columns, rows)


def _size(split: SplitStats) -> str:
    return f"{count_of(split['tokens'], 'token')} in {count_of(split['documents'], 'document')}"


def _lengths(stats: TokenStats) -> Bars:
    counts = [
        a + b
        for a, b in itertools.zip_longest(stats["train"]["lengths"], stats["val"]["lengths"], fillvalue=0)
    ]
    return doubling_bars("Document lengths", counts, "tokens, with the EOT", "documents")


def _commonest(commonest: CommonTokens) -> Table:
    rows = [
        (repr(t["text"]), t["id"], f"{t['count'] / commonest['counted']:.2%}") for t in commonest["tokens"]
    ]
    note = f"Counted on {commonest['counted']:,} tokens spread evenly over train."
    return Table("Most common tokens", ["token", "id", "share"], rows, note)

"""`task=train_tokenizer` on the corpus, read once, beside the trainers of `tokenizers` and gigatoken. In CPU time."""

from collections.abc import Iterator

from benchmarks.corpus import without_spaces
from benchmarks.measure import Bench, Row

VOCABULARY = 32_768


def rows(bench: Bench) -> Iterator[Row]:
    libraries = {"tokenizers": 2, "gigatoken": None}
    for text, folder in {"English": bench.corpus, "text without spaces": without_spaces(bench)}.items():
        job = bench.prep("task=train_tokenizer", f"dataset.path={folder}", f"vocab_size={VOCABULARY}")
        ours, *peers = bench.best(
            job, *(bench.peer("train_bpe", name, folder, VOCABULARY) for name in libraries)
        )
        for (name, goal), theirs in zip(libraries.items(), peers, strict=True):
            yield Row(
                f"train_tokenizer, {VOCABULARY:,} tokens from {text}, with its comparison with GPT-2",
                f"{ours.cpu_seconds:.1f} CPU s, {ours.megabytes:.0f} MB",
                f"the trainer of {name}, {theirs.cpu_seconds:.1f} CPU s, {theirs.megabytes:.0f} MB",
                theirs.cpu_seconds / ours.cpu_seconds,
                "× as fast",
                at_least=goal,
            )

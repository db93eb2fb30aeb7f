"""`task=train_tokenizer` on the corpus, read once, beside the trainers of `tokenizers` and gigatoken. In CPU time."""

from collections.abc import Iterator

from benchmarks.measure import Bench, Row

VOCABULARY = 32_768


def rows(bench: Bench) -> Iterator[Row]:
    job = bench.prep("task=train_tokenizer", f"dataset.path={bench.corpus}", f"vocab_size={VOCABULARY}")
    libraries = {"tokenizers": 2, "gigatoken": None}
    ours, *peers = bench.best(
        job, *(bench.peer("train_bpe", name, bench.corpus, VOCABULARY) for name in libraries)
    )
    for (name, goal), theirs in zip(libraries.items(), peers, strict=True):
        yield Row(
            f"train_tokenizer, {VOCABULARY:,} tokens, with its comparison with GPT-2",
            f"{ours.cpu_seconds:.1f} CPU s",
            f"the trainer of {name}, {theirs.cpu_seconds:.1f} CPU s",
            theirs.cpu_seconds / ours.cpu_seconds,
            "× as fast",
            at_least=goal,
        )

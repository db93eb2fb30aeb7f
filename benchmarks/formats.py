"""Each token format beside nanogpt, and datatrove's format beside datatrove."""

from collections.abc import Iterator

from benchmarks import corpus
from benchmarks.measure import Bench, Row


def rows(bench: Bench) -> Iterator[Row]:
    job = ["task=tokenize", f"dataset.path={corpus.first_files(bench, corpus.FILES // 4)}"]
    names = ["llmc", "npy", "megatron", "datatrove", "olmo"]
    plain, *others = bench.best(*(bench.prep(*job, f"format={name}") for name in ["nanogpt", *names]))
    for name, timing in zip(names, others, strict=True):
        ours, beside = f"{timing.seconds:.1f} s", f"nanogpt, {plain.seconds:.1f} s"
        yield Row(f"format={name}", ours, beside, plain.seconds / timing.seconds, "× as fast", at_least=0.85)

    files, tokenizer = corpus.first_files(bench, corpus.FILES // 10), "openai-community/gpt2"
    ours = bench.once(
        bench.prep("task=tokenize", f"dataset.path={files}", "format=datatrove", f"tokenizer={tokenizer}")
    )
    theirs = bench.once(bench.peer("datatrove_tokenizer", files, tokenizer, bench.out))
    beside, ratio = f"its DocumentTokenizer, {theirs.seconds:.0f} s", theirs.seconds / ours.seconds
    yield Row(
        "format=datatrove, same files", f"{ours.seconds:.1f} s", beside, ratio, "× as fast", at_least=30
    )

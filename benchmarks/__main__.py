"""Runs the chosen benchmarks, or all, and prints one table."""

import argparse
import compileall
import importlib
import sys
from pathlib import Path

from benchmarks.measure import Bench

NAMES = [
    "clean",
    "crawl",
    "curation",
    "stats",
    "train_tokenizer",
    "tokenize",
    "tokenizer_families",
    "serial",
    "formats",
    "remote",
    "ranks",
    "cluster",
    "driver",
    "shuffle",
    "checkpoints",
    "trainer_checkpoints",
    "convert",
    "servable",
    "average_diff",
    "merges",
    "gguf",
    "convert_gguf",
    "evaluate",
    "calibration",
    "lora",
    "sft",
    "samples",
    "hidden_states",
    "verify",
    "overhead",
    "scaling",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument(
        "--corpus", type=Path, default=Path("../shared/data/corpus"), help="a folder of parquet"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks or grows every input")
    parser.add_argument("--repeats", type=int, default=2, help="the best of so many runs counts")
    parser.add_argument(
        "--work", type=Path, default=Path("outputs/bench"), help="inputs are built and kept here"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is called {unknown.pop()}")
    bench = Bench(arguments.work.absolute(), arguments.corpus.absolute(), arguments.scale, arguments.repeats)
    compileall.compile_dir(Path(__file__).parents[1] / "prep", quiet=1)  # as an installed package is
    print("| case | prep | beside | result | goal | met |\n| --- | --- | --- | --- | --- | --- |")
    # Building an input may print, and stdout is for the table alone.
    table, sys.stdout = sys.stdout, sys.stderr
    for name in arguments.names or NAMES:
        for row in importlib.import_module(f"benchmarks.{name}").rows(bench):
            print(row, file=table, flush=True)


if __name__ == "__main__":
    main()

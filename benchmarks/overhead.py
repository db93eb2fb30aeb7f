"""What prep costs around the work: starting, finding that there is nothing to do, other entry points, and tracking."""

import dataclasses
import json
import shutil
import sys
from collections.abc import Iterator

import prep
from benchmarks import corpus
from benchmarks.measure import Bench, Row


def rows(bench: Bench) -> Iterator[Row]:
    done = bench.work / "quickstart"
    shutil.rmtree(done, ignore_errors=True)
    prep.run(experiment="quickstart", out=done, tracking="none")
    empty, *ours = dataclasses.replace(bench, repeats=5 * bench.repeats).best(
        bench.peer("empty_hydra_app", f"hydra.run.dir={bench.out}"),
        [sys.executable, "-m", "prep", "--help"],
        bench.prep("experiment=quickstart", f"out={done}"),
    )
    for case, timing in zip(["--help", "an up-to-date rerun"], ours, strict=True):
        beside, ratio = f"an empty Hydra app, {empty.seconds:.2f} s", timing.seconds / empty.seconds
        yield Row(case, f"{timing.seconds:.2f} s", beside, ratio, "× the time", at_most=1.5)

    yield from _entry_points(bench)

    tracked = ["tracking=local", f"tracking.uri=sqlite:///{bench.work}/store/mlflow.db"]
    bench.once(bench.prep("experiment=quickstart", *tracked))  # creates the store
    for case, files, keys in ("on every core", 20, []), ("with a core to spare", 10, ["workers=1"]):
        job = ["task=tokenize", f"dataset.path={corpus.first_files(bench, files)}", *keys]
        without, with_it = bench.best(bench.prep(*job), bench.prep(*job, *tracked))
        ours, beside = f"{with_it.seconds:.1f} s", f"tracking off, {without.seconds:.1f} s"
        yield Row(
            f"tracking a job {case}", ours, beside, with_it.seconds - without.seconds, "s more", at_most=1
        )


def _entry_points(bench: Bench) -> Iterator[Row]:
    """Time one job on the command line, and in each other way to run it."""
    files = str(corpus.first_files(bench, 10))
    steps = bench.work / "steps.yaml"
    steps.write_text(json.dumps({"steps": {"tokens": {"task": "tokenize", "dataset": {"path": files}}}}))
    call = f"import prep; prep.run('tokenize', dataset={{'path': {files!r}}}, out={str(bench.out)!r}, tracking='none')"
    job = "task=tokenize", f"dataset.path={files}"
    ways = {
        "prep.run": [sys.executable, "-c", call],
        "a pipeline": bench.prep("task=pipeline", f"steps={steps}"),
        "a sweep": bench.prep("-m", *job),
    }
    plain, *others = bench.best(bench.prep(*job), *ways.values())
    for way, timing in zip(ways, others, strict=True):
        beside, ratio = f"the command line, {plain.seconds:.1f} s", timing.seconds / plain.seconds
        yield Row(
            f"tokenize through {way}", f"{timing.seconds:.1f} s", beside, ratio, "× the time", at_most=1.2
        )

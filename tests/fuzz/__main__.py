"""Fuzzes the parsers with atheris: `python -m tests.fuzz [NAME] [--seconds N]`."""

import argparse
import gc
import logging
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import FunctionType

from numba.core.dispatcher import Dispatcher

from tests.fuzz.targets import TARGETS

MEMORY_MB = 1024
INPUT_SECONDS = 5
FINDINGS = Path("outputs/fuzz")


def fuzz(name: str, seconds: int, folder: Path) -> None:
    """Never returns: libFuzzer ends the process."""
    import atheris

    logging.disable()
    warnings.simplefilter("ignore")
    target, corpus = TARGETS[name], folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)
        target.run(seed, folder)  # imports and compiles, which takes longer than an input may
    loaded = gc.get_objects()
    kernels = {each.py_func for each in loaded if issubclass(type(each), Dispatcher)}
    for each in {
        each for each in loaded if type(each) is FunctionType
    } - kernels:  # numba needs those unchanged
        if each.__globals__.get("__name__", "").startswith("prep."):
            atheris.instrument_func(each)
    words = [
        *"[]{}(),:'\"\\\x1e\x1f",
        "\x1f[\x1f",
        "\x1f]\x1f",
        "null",
        "NaN",
        "1e999",
        "-1",
        r"\ud800",
        "://",
        "${",
    ]
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {
        "max_total_time": seconds,
        "timeout": INPUT_SECONDS,
        "rss_limit_mb": MEMORY_MB,
        "max_len": max(2048, 2 * max(map(len, target.seeds))),
        "dict": folder / "words",
        "artifact_prefix": f"{FINDINGS}/{name}-",
        "print_final_stats": 1,
    }
    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, lambda data: target.run(data, folder))
    atheris.Fuzz()


def passes(name: str, seconds: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={seconds}", f"--inside={folder}"]
        checks = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(FINDINGS.absolute() / "kernels")}
        env = os.environ | (checks if TARGETS[name].check_bounds else {})
        done = subprocess.run(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
    if done.returncode:
        print("\n".join(line[:300] for line in done.stdout.splitlines()[-60:]))
    count = re.search(r"number_of_executed_units: (\d+)", done.stdout)
    verdict = "FAILED" if done.returncode else "ok"
    print(f"{name:12} {int(count[1]) if count else 0:>10,} inputs  {verdict}", flush=True)
    return not done.returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("name", nargs="?", help="one target; all of them by default")
    parser.add_argument("--seconds", type=int, default=25, help="for each target")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        fuzz(given.name, given.seconds, given.inside)
    if given.name and given.name not in TARGETS:
        parser.error(f"the targets are {', '.join(TARGETS)}")
    FINDINGS.mkdir(parents=True, exist_ok=True)
    results = [passes(name, given.seconds) for name in ([given.name] if given.name else TARGETS)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

"""Fuzzes the parsers with atheris: `python -m tests.fuzz [NAME] [--seconds N]`."""

import argparse
import logging
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

MEMORY_MB = 1024
INPUT_SECONDS = 5
FINDINGS = Path("outputs/fuzz")


def fuzz(name: str, seconds: int, folder: Path) -> None:
    """Never returns: libFuzzer ends the process."""
    import atheris

    with atheris.instrument_imports(include=["prep"]):
        from tests.fuzz.targets import TARGETS

    logging.disable()
    warnings.simplefilter("ignore")
    target, corpus = TARGETS[name], folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)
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
        "max_len": 2048,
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
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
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
    from tests.fuzz.targets import TARGETS  # late, since atheris must see the first import of prep

    if given.name and given.name not in TARGETS:
        parser.error(f"the targets are {', '.join(TARGETS)}")
    FINDINGS.mkdir(parents=True, exist_ok=True)
    results = [passes(name, given.seconds) for name in ([given.name] if given.name else TARGETS)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

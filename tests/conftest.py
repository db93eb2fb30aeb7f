import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from prep.tokenizers.encoder import Encoder

ROOT = Path(__file__).parent.parent
FIRST_RELEASE, SECOND_RELEASE = "3443070", "c301761"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of ids: gzip's hold the time, and xdist's processes must agree on every id."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Spares the garbage collector the objects of torch, transformers and pytest, which stay for good."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Every test stands in its own folder, so that default outputs land there."""
    monkeypatch.chdir(tmp_path)
    for name in "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture
def short_lease(monkeypatch):
    """A job that follows a dead one on a URL waits a moment instead of seconds."""
    monkeypatch.setattr("prep.engine.locks.RENEWAL_SECONDS", 0.04)
    monkeypatch.setattr("prep.engine.locks.EXPIRY_SECONDS", 0.3)


class CommandLine:
    """`python -m prep` as a real process. Tracking is off unless a test names it."""

    def __init__(self, env=None):
        self.env = env or {}

    def start(self, *arguments, env=None, **options):
        untracked = [] if any(str(each).startswith("tracking") for each in arguments) else ["tracking=none"]
        return subprocess.Popen(
            [sys.executable, "-m", "prep", *map(str, arguments), *untracked],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | self.env | (env or {}),
            **options,
        )

    def run(self, *arguments, **options):
        with self.start(*arguments, **options) as process:
            stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run_all(self, lines):
        """Runs several command lines in one process, which saves their start-up."""
        script = (
            "import sys; from prep.__main__ import main\n"
            "for line in sys.argv[1:]: assert main([*line.split(), 'tracking=none']) == 0, line"
        )
        lines = [line.replace(" tracking=none", "") for line in lines]
        subprocess.run([sys.executable, "-c", script, *lines], env=os.environ | self.env, check=True)

    def __call__(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done

    def fails(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode != 0, done.stdout
        assert "Traceback" not in done.stderr, done.stderr
        return done.stderr


@pytest.fixture
def cli():
    return CommandLine()


def _release(commit, folder):
    """The command line of a release, run from this repository's history."""
    source = subprocess.run(["git", "-C", ROOT, "archive", commit, "prep", "conf"], capture_output=True)
    if source.returncode:
        pytest.skip(f"This copy lacks commit {commit}. Use a full clone.")
    subprocess.run(["tar", "-x", "-C", folder], input=source.stdout, check=True)
    return CommandLine({"PYTHONPATH": str(folder)})


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return _release(FIRST_RELEASE, tmp_path_factory.mktemp("first_release"))


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return _release(SECOND_RELEASE, tmp_path_factory.mktemp("second_release"))


@pytest.fixture
def encoded(monkeypatch):
    """Every text that reaches the encoder."""
    seen, encode = [], Encoder.encode

    def spy(self, batch):
        seen.extend(batch.to_pylist())
        return encode(self, batch)

    monkeypatch.setattr(Encoder, "encode", spy)
    return seen

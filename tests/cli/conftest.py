import shlex
from pathlib import Path

import pytest

from prep.cli.main import main
from tests.corpora import texts, write_jsonl


class InProcess:
    """The command line, run in this process. Tracking is off unless the line names it."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, line, status=0):
        words = shlex.split(line)
        code = main(words if "tracking" in line else [*words, "tracking=none"])
        self.out, self.err = self._capsys.readouterr()
        assert code == status, self.err
        return self.out

    def refuses(self, line):
        self(line, status=2)
        return self.err


@pytest.fixture
def run(capsys):
    return InProcess(capsys)


@pytest.fixture
def rows():
    """The documents of in.jsonl."""
    write_jsonl("in.jsonl", documents := texts(100))
    return documents


@pytest.fixture
def write():
    def write(path, text):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)

    return write

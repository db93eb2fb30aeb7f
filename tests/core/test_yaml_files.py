"""YAML files as people type and save them."""

from pathlib import Path

import pytest

from prep import PrepError
from prep.core.yaml_files import read_yaml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_unicode_encoding_gives_the_same_values(encoding):
    Path("a.yaml").write_text("a:\n  b: Zürich\n", encoding, newline="\r\n")
    assert read_yaml(Path("a.yaml")) == {"a": {"b": "Zürich"}}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a:\n  b: Zürich\n".encode("cp1252"), "not valid UTF-8 in line 2"),
        (b"a:\n\tb: 1\n", "line 2 is indented with a tab"),
        ("a:\n  b:\xa01\n  c: 2\n".encode(), "line 2 has a no-break space"),
        (b"```yaml\na: 1\n```\n", "line 1 is a Markdown fence"),
        (b"a: 1\nb: [\n", r'a\.yaml", line 3'),
    ],
)
def test_an_error_names_the_line_and_the_cause(content, words):
    Path("a.yaml").write_bytes(content)
    with pytest.raises(PrepError, match=words):
        read_yaml(Path("a.yaml"))

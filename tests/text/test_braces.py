"""Brace patterns, against bash."""

import random
import subprocess

import pytest

from prep.core.errors import SettingsError
from prep.text.exclusion import expand_braces, expand_path


def pattern(rng, depth=0):
    def part():
        kind = rng.randrange(6 if depth < 2 else 4)
        if kind < 2:
            return rng.choice(["a", "b/", ".json", "-1", "_{x}"])
        if kind == 2:
            ends = rng.choices(["0", "2", "03", "008", "10"], k=2)
            return "{" + "..".join(ends) + rng.choice(["", "..3"]) + "}"
        if kind == 3:
            return rng.choice(["{a..c}", "{F..D}"])
        return (
            "{" + ",".join(rng.choice(["", pattern(rng, depth + 1)]) for _ in range(rng.randint(2, 3))) + "}"
        )

    return "".join(part() for _ in range(rng.randint(1, 2)))


def test_expansions_are_those_of_bash():
    rng = random.Random(0)
    patterns = [f"p{pattern(rng)}" for _ in range(300)]
    script = "\n".join(f"echo {each}" for each in patterns)
    lines = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout
    for each, line in zip(patterns, lines.splitlines(), strict=True):
        assert expand_braces(each) == list(dict.fromkeys(line.split())), each


@pytest.mark.parametrize("huge", ["{0..999999999999}", "{a,b}" * 40, "{" * 5000 + "a,b" + "}" * 5000])
def test_a_pattern_with_too_many_expansions_is_refused(huge):
    with pytest.raises(SettingsError, match="Use a glob"):
        expand_braces(huge)


def test_a_query_and_an_existing_folder_are_not_patterns(tmp_path):
    assert expand_path("https://host/{a,b}.csv?k={1,2}")[1] == [
        f"https://host/{n}.csv?k={{1,2}}" for n in "ab"
    ]
    (folder := tmp_path / "run{1,2}").mkdir()
    assert expand_path(f"{folder}/{{a,b}}.txt")[1] == [f"{folder}/a.txt", f"{folder}/b.txt"]

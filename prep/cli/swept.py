"""The keys that a sweep varies: their values in each arm, and their shortest clear names."""

import re
from collections.abc import Collection, Iterable

_VAGUE = ("path", "name", "file", "steps", "time", "status")


def swept_in(name: str) -> dict[str, str]:
    """Read the swept values back from the name of a recorded job."""
    pairs = (each.partition("=") for each in re.split(r" (?=[A-Za-z_][\w./@-]*=)", name) if each)
    return {key if sign else "arm": value if sign else key for key, sign, value in pairs}


def short_names(swept: Collection[str], known: Iterable[str]) -> dict[str, str]:
    """Name each swept key by the fewest of its last words with which no other key or group of the jobs ends."""
    others = set(swept) | {
        ".".join(words[:count])
        for words in (key.split(".") for key in (*swept, *known))
        for count in range(1, len(words) + 1)
        if count > 2 or words[0] != "steps"
    }

    def shortest(key: str) -> str:
        words = key.split(".")
        for ending in (".".join(words[-count:]) for count in range(1, len(words))):
            if ending not in _VAGUE and not any(f".{o}".endswith(f".{ending}") for o in others - {key}):
                return ending
        return key

    return {key: shortest(key) for key in swept}

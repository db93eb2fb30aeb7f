"""The resolvers that `${...}` can call, and lists written into text."""

import contextlib
import datetime
import re
from collections.abc import Callable, Iterator
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, ListConfig, OmegaConf

from prep.cli.presets import PACKAGE
from prep.core.names import slug

_ABSENT = object()
_PATH_KEYS = ("out", "dir", "subdir")
_BRACES = re.compile(r"(\\*)\$\{|\{|\}")


@contextlib.contextmanager
def own_resolvers(now: datetime.datetime) -> Iterator[None]:
    """Register prep's resolvers, and put Hydra's back afterwards, since the caller may be a Hydra app."""
    resolvers: dict[str, Callable[..., Any]] = {
        "now": lambda pattern: now.strftime(pattern),  # one time for all jobs and steps
        "hydra": _hydra,
        "prep_data": lambda name: str(PACKAGE / "data" / name),
        "prep_text": _as_text,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    try:
        yield
    finally:
        setup_globals()


def _hydra(path: str, *, _root_: DictConfig) -> Any:
    """Look up `${hydra:path}`. Hydra's own resolver would put "None" in a path for a mistyped name."""
    if (value := OmegaConf.select(_root_.hydra, path, default=_ABSENT)) is not _ABSENT:
        return value
    if path == "job.id":
        raise LookupError("prep plans every job before Slurm gives it an id. Use ${hydra:job.num}.")
    raise LookupError(f"Hydra has no value {path}. --cfg hydra lists its keys.")


def _as_text(value: Any) -> Any:
    if isinstance(value, DictConfig):
        raise TypeError(
            f"a table cannot be part of a text. Name one of its keys: {', '.join(map(str, value))}."
        )
    return "_".join(slug(str(_as_text(item))) for item in value) if isinstance(value, ListConfig) else value


def join_lists_in_text(config: DictConfig) -> None:
    """Make each list that is interpolated into a text or a path read `a_b`, not `['a', 'b']`."""
    _join_lists(config, OmegaConf.to_container(config))


def _join_lists(config: Any, raw: Any) -> None:
    for name, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            if name not in ("launcher", "sweeper", "overrides") and "${" in str(value):
                _join_lists(config[name], value)
        elif isinstance(value, str) and "${" in value:
            spans = list(_interpolations(value))
            if spans == [(0, len(value))] and name not in _PATH_KEYS:
                continue  # a whole list, as in `inputs: ${vars.folders}`
            for start, end in reversed(spans):
                value = f"{value[:start]}${{prep_text:{value[start:end]}}}{value[end:]}"
            config[name] = value


def _interpolations(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each outermost `${...}`."""
    depth = start = 0
    for found in _BRACES.finditer(text):
        if depth:
            depth += -1 if found[0] == "}" else 1
            if not depth:
                yield start, found.end()
        elif found[1] is not None and len(found[1]) % 2 == 0:
            depth, start = 1, found.end() - 2

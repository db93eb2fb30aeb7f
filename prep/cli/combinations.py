"""Expands the overrides of a sweep, and `hydra.sweeper.params`, into the overrides of each job."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType

from prep.cli.compose import Composer
from prep.cli.errors import hydra_errors
from prep.cli.hydra_keys import sweep_params
from prep.cli.overrides import is_choice, key_of, quoted, rewrite
from prep.cli.sweep_functions import JOB_LIMIT
from prep.core.errors import SettingsError


@dataclass(frozen=True)
class Combinations:
    jobs: list[list[str]]
    """The overrides of each job, in Hydra's order."""
    comma_swept: dict[str, list[str]]
    """The keys whose bare commas were read as a sweep, with their values."""


def combinations(overrides: Sequence[str], composer: Composer) -> Combinations:
    comma_swept: dict[str, list[str]] = {}
    parser, typed = OverridesParser.create(composer.loader), {key_of(each).lstrip("~") for each in overrides}
    numbered = []
    for job in _expand(overrides, parser, comma_swept):
        # Each experiment of a sweep may have params of its own.
        preview = composer.preview(job)
        params = rewrite(sweep_params(preview), composer.presets, True, preview.get("task"))
        params = [each for each in params if key_of(each) not in typed]
        numbered += [(at, [*more, *job]) for at, more in enumerate(_expand(params, parser, comma_swept))]
        _check_count(len(numbered))
    return Combinations([job for _, job in sorted(numbered, key=lambda pair: pair[0])], comma_swept)


def _expand(
    overrides: Sequence[str], parser: OverridesParser, comma_swept: dict[str, list[str]]
) -> list[list[str]]:
    options = []
    with hydra_errors():
        for each in parser.parse_overrides(list(overrides)) if overrides else ():
            line = str(each.input_line)
            if each.is_delete() or not each.is_sweep_override():
                options.append([line])
                continue
            values = _values(each, key_of(line), is_choice(line))
            options.append([f"{each.get_key_element()}={value}" for value in values])
            if each.value_type is ValueType.SIMPLE_CHOICE_SWEEP and not is_choice(line):
                comma_swept[key_of(line)] = values
    _check_count(math.prod(map(len, options)))
    return list(map(list, itertools.product(*options)))


def _values(sweep: Override, name: str, is_group: bool) -> list[str]:
    if sweep.is_hydra_override():
        raise SettingsError(f"{name} cannot be swept: Hydra's own keys hold for the whole sweep.")
    if sweep.is_interval_sweep():
        raise SettingsError(f"{name} needs values to try, such as 1,2,3 or range(1,4), not an interval.")
    if sweep.value_type is ValueType.GLOB_CHOICE_SWEEP and not is_group:
        raise SettingsError(
            f"glob() chooses among a group's presets, and {name} is not a group. List the values."
        )
    try:
        values = list(map(str, itertools.islice(sweep.sweep_iterator(_as_override), JOB_LIMIT + 1)))
    except ValueError as error:  # a range whose step is 0
        raise SettingsError(f"The sweep over {name} is not valid: {error}.") from None
    if not values:
        raise SettingsError(f"The sweep over {name} has no values.")
    return values


def _as_override(value: Any) -> str:
    """Write one value of a sweep. Hydra's functions strip the quotes that keep `1.10` a text."""
    return quoted(value) if isinstance(value, str) else Override._get_value_element_as_str(value)


def _check_count(count: int) -> None:
    if count > JOB_LIMIT:
        raise SettingsError(f"A sweep has at most {JOB_LIMIT:,} jobs, and this one has more.")

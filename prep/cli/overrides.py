"""Rewrites `key=value` as people type it into Hydra's override grammar.

Hydra would read `1.10` as a float, refuse brackets and accents, and treat `+key` unlike `key`.
So values reach it as quoted text, and each key's own parser gives them their type.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from prep.cli.presets import BUILT_IN, COMMON_GROUPS, NO_PRESET, SEARCH_PATH, Presets
from prep.cli.request import Common
from prep.core.errors import SettingsError, nearest
from prep.core.quantities import parse_count, parse_size
from prep.core.secrets import redact, redact_all, redact_script
from prep.core.settings import Choice, keys_of, list_items, split_commas, unquoted
from prep.tasks import NAMES, find_task, task_names

JOB_LIMIT = 10_000
_CALL = re.compile(r"(?:range|choice|glob|sort|shuffle|interval|tag|int|float|str|bool)\((.*)\)", re.DOTALL)
_RANGE = re.compile(r"\brange\(([^()]*)\)")
_UNIT = re.compile(r"(?<=[0-9. ])[A-Za-z]+\Z")
_OVERRIDE = re.compile(r"(\+{0,2})([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL | re.ASCII)
_PLAIN = re.compile(r"null|true|false|0|[1-9][0-9]{0,17}")
_MAPPING = re.compile(r"\{\s*([A-Za-z_][\w-]*\s*:.*)\}", re.DOTALL)
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?""", re.DOTALL)
_HYDRA_TEXT = re.compile(r"hydra\.(run\.dir|sweep\.(sub)?dir|output_subdir|job\.name|job\.env_set\.\w+)")
_NESTING = 16
"""Hydra's and OmegaConf's parsers recurse, by many frames per level."""
LISTED = "listed"
"""Hydra reads any override of a group's name as a preset, so other values for such a key go under this one."""
STEP_DOT = "__"
"""Stands for the dots in a step's key, so that `dataset.where` does not replace the preset in `dataset`."""
SHORTHAND = {
    "steps": "file",
    "dataset": "dataset.path",
    "val_dataset": "val_dataset.path",
    "calibration": "calibration.path",
    "tokenizer": "tokenizer.name",
    "recipe": "recipe.file",
    "variants": f"{LISTED}.variants",
}
"""The key that takes a group's value when it names no preset."""


def rewrite(
    typed: Sequence[str], presets: Presets, sweep: bool = False, task: str | None = None
) -> list[str]:
    """Turn command-line words into Hydra overrides. Commas separate jobs if `sweep` is set."""
    task = task or presets.task_of(typed)
    rewritten: dict[str, str] = {}
    for word in typed:
        if word.startswith("~"):
            rewritten[word] = word
            continue
        if not (match := _OVERRIDE.fullmatch(word)):
            raise SettingsError(f"Expected key=value, with no spaces around the sign, but got {word}.")
        plus, name, value = match.groups()
        name = re.sub(r"\A(\w+)@\1\Z", r"\1", name)  # a group's own package
        if name.startswith(("hydra.", "hydra/")):
            override = _hydra_override(plus, name, value)
        elif "@" in name or "/" in name:
            override = f"+{name}={value}"  # a nested group, or a preset for another package
        else:
            override = _job_override(name, value, presets, sweep, task)
        if name != SEARCH_PATH:  # `Presets` has its folders
            rewritten[name if name.startswith("hydra") else key_of(override)] = override
    for override in rewritten.values():
        name, _, value = override.partition("=")
        # OmegaConf parses an interpolation even inside quotes.
        parsed = value if "${" in value else _QUOTED.sub("", value)
        depths = itertools.accumulate(1 if char in "[({" else -1 for char in re.findall(r"[][(){}]", parsed))
        _check_nesting(max(name.count(".") + name.count("["), max(depths, default=0)))
    return list(rewritten.values())


def _hydra_override(plus: str, name: str, value: str) -> str:
    if _HYDRA_TEXT.fullmatch(name):
        return f"++{name}={value if value == 'null' else quoted(unquoted(value))}"
    if name.startswith("hydra.sweeper.params."):
        swept = name.removeprefix("hydra.sweeper.params.")
        return f"++hydra.sweeper.params={{{swept}:{quoted(unquoted(value))}}}"
    return f"{plus}{name}={value}"


def _job_override(name: str, value: str, presets: Presets, sweep: bool, task: str | None) -> str:
    groups, call = presets.groups, is_call(value) and not os.path.lexists(value)
    values = (split_commas(value) or [""]) if sweep else [unquoted(value)]
    text = _call(value) if call else ",".join(_value_in(value, each) for each in values)
    if name.startswith("steps.") and name.count(".") > 2:
        _, step, key = name.split(".", 2)
        return f"++steps.{step}.{key.replace('.', STEP_DOT)}={text}"
    if (
        re.fullmatch(r"steps\.[^.]+\.\w+", name)
        and takes_paths(name.rpartition(".")[2])
        and text.startswith("[")
    ):
        return f"++{name}{STEP_DOT}path={text}"  # Hydra cannot put a list in the place of a table
    if re.fullmatch(r"sources\.[\w-]+", name) and value != "null" and not _MAPPING.fullmatch(value):
        return f"++{name}.path={text}"  # or the source's next key would replace the path
    if name == "task":
        for each in () if call else set(values) - set(presets.options(name)):
            if each in presets.options("experiment") and each not in task_names():
                raise SettingsError(f"{each} is an experiment, not a task: prep experiment={each} ...")
            find_task(each)
        return f"task={text}"
    if (name not in groups and name not in SHORTHAND) or _MAPPING.fullmatch(value):
        return f"++{name}={text}"
    own_group = name not in BUILT_IN.groups
    known = [*presets.options(name), "null"]
    # Hydra can choose several options of a group at once, as a list.
    unknown = [v for v in values if not set((own_group and list_items(v)) or [v]).issubset(known)]
    if (unknown or not own_group) and _is_plain_key(name, task, presets):
        return f"++{LISTED}.{name}={text}" if name in groups else f"++{name}={text}"
    if name in groups and (not unknown or (call and name not in SHORTHAND) or _names_presets(value, known)):
        options = text if call else ",".join(NO_PRESET if each == "null" else _value(each) for each in values)
        return f"{'+' * own_group}{name}={options}"  # a group that is in no defaults list must be appended
    if name not in SHORTHAND:
        if set(values) <= set(_words_of(name, task)):  # such as a token format that has no preset
            return f"++{LISTED}.{name}={text}"
        if name == "experiment" and unknown[0] in NAMES:
            raise SettingsError(f"{unknown[0]} is a task, not an experiment: prep task={unknown[0]} ...")
        if task in NAMES and not own_group and name not in (*COMMON_GROUPS, *presets.task_groups(task)):
            return f"++{LISTED}.{name}={text}"  # reported as a key that this task lacks
        raise SettingsError(
            f"There is no {name} called {unknown[0]}.{nearest(unknown[0], known[:-1])} "
            f"The choices: {', '.join(known[:-1])}."
        )
    if unknown and len(unknown) < len(values):
        raise SettingsError(f"A sweep over {name} takes presets, or values of {SHORTHAND[name]}, not both.")
    return f"++{SHORTHAND[name]}={text}"


def takes_paths(group: str) -> bool:
    """Tell whether a group is a dataset, for which a list stands for its `path`."""
    return SHORTHAND.get(group) == f"{group}.path"


def _names_presets(call: str, known: Sequence[str]) -> bool:
    """Tell whether a call such as `choice(c4,dclm)` or `glob(*)` is a sweep over presets."""
    return is_call(call) and ("glob(" in call or any(word in known for word in re.findall(r"[^(), ]+", call)))


def _is_plain_key(name: str, task: str | None, presets: Presets) -> bool:
    """Tell whether the task has a key that only shares its name with a group, as a plugin's `format` may."""
    if not task or name in COMMON_GROUPS or (task, name) == ("pipeline", "steps"):
        return False
    try:
        kinds = Common, find_task(task).settings
    except SettingsError:  # a sweep over tasks, or a preset that extends one
        return False
    if name in presets.task_groups(task):
        return False
    return any(each.name == name and "key" in each.metadata for kind in kinds for each in fields(kind))


def _words_of(name: str, task: str | None) -> Sequence[str]:
    """Return the words that a built-in task's key takes, if it is a choice."""
    spec = dict(keys_of(find_task(task).settings)).get(name) if task in NAMES else None
    return spec.parse.words if spec and isinstance(spec.parse, Choice) else ()


def _value_in(typed: str, value: str) -> str:
    """Rewrite one of the values in `typed`. Brackets inside quotes are text, as in Hydra."""
    is_text = value.startswith("[") and any(f"{quote}{value}{quote}" in typed for quote in "'\"")
    # A list's parser reads its items from text too, unless they are mappings.
    has_mapping = any(map(_MAPPING.fullmatch, list_items(value) or ()))
    return quoted(value) if is_text and not has_mapping else _value(value)


def _call(value: str) -> str:
    if value.startswith("choice(") and not any(map(is_call, items := split_commas(value[7:-1]))):
        return f"choice({','.join(map(_value, items))})"
    return expand_ranges(value)


def _check_nesting(depth: int) -> None:
    if depth > _NESTING:
        raise SettingsError(f"A key or a value is nested more than {_NESTING} deep.")


def key_of(override: str) -> str:
    """Return the key of a rewritten override, as it was typed."""
    return override.lstrip("+").removeprefix(f"{LISTED}.").partition("=")[0].replace(STEP_DOT, ".")


def is_choice(override: str) -> bool:
    """Tell whether a rewritten override chooses a group's preset."""
    return not override.startswith(("++", "~")) and not key_of(override).startswith("hydra.")


def as_typed(override: str) -> str:
    """Return a rewritten override as people would write it, without secrets."""
    name, (_, sign, value) = key_of(override), override.partition("=")
    plain = redact_script(value).replace("'", "") if value.startswith(("[", "{")) else unquoted(value)
    return f"{name}{sign}{redact_all(plain, name, redact_script if 'hydra.' in name else redact) if sign else ''}"


def from_python(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Turn keyword arguments into command-line words."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from from_python(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={_typed(value, nested=False)}"


def _typed(value: Any, nested: bool) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_typed(item, True)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_typed(item, True) for item in value) + "]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    word = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    quote = "'" if "'" not in word else '"'
    needs_quotes = nested or is_call(word) or list_items(word) is not None
    return f"{quote}{word}{quote}" if needs_quotes and quote not in word else word


def _value(value: str, depth: int = 0) -> str:
    _check_nesting(depth)
    if _PLAIN.fullmatch(value):
        return value
    if (items := list_items(value)) is not None and not os.path.lexists(value):
        return f"[{','.join(_value(item, depth + 1) for item in items)}]"
    if mapping := _MAPPING.fullmatch(value):
        pairs = (item.partition(":") for item in split_commas(mapping[1]))
        entries = (f"{name.strip()}:{_value(unquoted(item.strip()), depth + 1)}" for name, _, item in pairs)
        return "{" + ",".join(entries) + "}"
    return quoted(value)


def quoted(value: str) -> str:
    """Quote any text for Hydra's override grammar."""
    # Backslashes are special only before a quote, the closing one included.
    return "'" + re.sub(r"(?<!\\)(\\*+)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value) + "'"


def is_call(value: str) -> bool:
    """Tell whether a value is one call of a function of Hydra's grammar."""
    found = _CALL.fullmatch(value)
    return found is not None and list_items(f"[{found[1]}]") is not None


def expand_ranges(call: str) -> str:
    """Replace each range with units by its values: `range(1k,3k,1k)` becomes `choice(1k,2k)`."""
    return _RANGE.sub(_range_values, call)


def _range_values(found: re.Match[str]) -> str:
    arguments = split_commas(found[1])
    if not (units := [unit[0] for each in arguments if (unit := _UNIT.search(each))]):
        return found[0]
    named = {"start": "0", "step": "1"}
    places = ["stop"] if len(arguments) == 1 else ["start", "stop", "step"]
    for place, each in zip(places, arguments, strict=False):
        name, _, value = each.rpartition("=")
        named[name.strip() or place] = value.strip()
    if len(arguments) > 3 or named.keys() != {"start", "stop", "step"}:
        raise SettingsError(f"{found[0]} must be range(start,stop,step), as in range(10k,30k,10k).")
    is_size = any(len(unit) > 1 for unit in units)
    parse: Callable[[str], int] = parse_size if is_size else parse_count
    try:
        start, stop, step = (
            0 if value == "0" else -parse(value[1:]) if value.startswith("-") else parse(value)
            for value in (named["start"], named["stop"], named["step"])
        )
    except SettingsError as error:
        raise SettingsError(f"{found[0]}: {error}.") from None
    if not (step and (values := range(start, stop, step)[: JOB_LIMIT + 1]) and len(values) <= JOB_LIMIT):
        raise SettingsError(
            f"{found[0]} must have from 1 to {JOB_LIMIT:,} values. Check its step, as in range(10k,30k,10k)."
        )
    sizes = sorted(((parse(f"1{unit}"), unit) for unit in [*units, "B" * is_size]), reverse=True)
    shown = (
        next(f"{n // size}{unit}" for size, unit in sizes if n % size == 0) if n else "0" for n in values
    )
    return f"choice({','.join(shown)})"

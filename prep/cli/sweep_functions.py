"""Adapts the functions of Hydra's override grammar, such as `range(...)`, to counts and sizes with units."""

import re
from collections.abc import Callable

from prep.core.errors import SettingsError
from prep.core.lists import list_items, split_commas
from prep.core.quantities import parse_count, parse_size

JOB_LIMIT = 10_000
_CALL = re.compile(r"(?:range|choice|glob|sort|shuffle|interval|tag|int|float|str|bool)\((.*)\)", re.DOTALL)
_RANGE = re.compile(r"\brange\(([^()]*)\)")
_UNIT = re.compile(r"(?<=[0-9. ])[A-Za-z]+\Z")


def is_call(value: str) -> bool:
    """Tell whether a value is one call of a function of Hydra's grammar."""
    found = _CALL.fullmatch(value)
    return found is not None and list_items(f"[{found[1]}]") is not None


def expand_ranges(call: str) -> str:
    """Replace each range with units by its values: `range(1k,3k,1k)` becomes `choice(1k,2k)`."""
    return _RANGE.sub(_expand, call)


def _expand(found: re.Match[str]) -> str:
    arguments = split_commas(found[1])
    if not (units := [unit[0] for each in arguments if (unit := _UNIT.search(each))]):
        return found[0]
    named = {"start": "0", "step": "1"}
    for place, each in zip(
        ["stop"] if len(arguments) == 1 else ["start", "stop", "step"], arguments, strict=False
    ):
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

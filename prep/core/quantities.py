"""Counts and sizes, as people type them and as people read them."""

import re
from decimal import Context, Decimal

from prep.core.errors import SettingsError

_QUANTITY = re.compile(
    r"([0-9][0-9_]{0,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][+-]?[0-9]{1,2})? ?([A-Za-z]*)"
)
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZE_UNITS = (
    {"b": 1}
    | {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
    | {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
)
_EXACT = Context(prec=128)  # the default of 28 digits would round a long fraction to a whole number
_LARGEST = 2**63 - 1
_LARGEST_BARE_SIZE = 1_000_000


def _quantity(value: object) -> tuple[Decimal, str] | None:
    match = _QUANTITY.fullmatch(str(value).strip())
    return (Decimal(match[1].replace("_", "") + (match[2] or "")), match[3].lower()) if match else None


def parse_count(value: object) -> int:
    """Parse a count such as `3e9`, `3B`, `500M`, `10k` or `3_000_000`."""
    quantity = _quantity(value)
    if quantity is None or quantity[1] not in _COUNT_UNITS:
        raise SettingsError("expected a count such as 3e9, 3B, 500M, 10k or 3_000_000")
    count = _EXACT.multiply(quantity[0], _COUNT_UNITS[quantity[1]])
    if count > _LARGEST:
        raise SettingsError("the count does not fit in 64 bits")
    if count != int(count):
        raise SettingsError(f"a count must be whole, and this is {count.normalize(_EXACT):f}")
    return int(count)


def parse_size(value: object) -> int:
    """Parse a size such as `5GB` (decimal) or `5GiB` into bytes. A bare number is MiB."""
    quantity = _quantity(value)
    if quantity is None or (quantity[1] and quantity[1] not in _SIZE_UNITS):
        raise SettingsError("expected a size such as 5GB, 500MB or 5GiB")
    number, unit = quantity
    if not unit and number > _LARGEST_BARE_SIZE:
        raise SettingsError(f"ambiguous, since a bare size is MiB; for bytes write {number:f}B")
    size = int(number * _SIZE_UNITS[unit or "mib"])
    if not 0 < size <= _LARGEST:
        raise SettingsError("a size must be at least one byte and fit in 64 bits")
    return size


def _scaled(number: float, units: list[str]) -> str:
    power = 0
    while number >= 999.5 and power < len(units) - 1:
        number, power = number / 1000, power + 1
    return f"{number:.3g}{units[power]}"


def show_count(count: float) -> str:
    return _scaled(count, ["", "k", "M", "B", "T"])


def count_of(count: int, noun: str, plural: str = "") -> str:
    """Return "1 row" or "1,200 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def show_size(size: float) -> str:
    return _scaled(size, [" B", " kB", " MB", " GB", " TB", " PB"])


def show_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"

"""Names, loads and fingerprints the user's own filters, given as `package.module:function`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from prep.cleaning.filters.thresholds import THRESHOLDS
from prep.core.errors import SettingsError, nearest
from prep.core.settings import text
from prep.core.user_code import REFERENCE, describe_error, import_attribute, search_working_folder
from prep.core.user_sources import Source, own_sources, use_current_sources
from prep.stores.files import Input


def filter_name(value: Any) -> str:
    """Parse one item of `filters`: the name of a built-in filter, or a reference to a function."""
    name = text(value)
    if name in THRESHOLDS or (REFERENCE.fullmatch(name) and ".py:" not in name):
        return name
    if any(mark in name for mark in ":/."):
        raise SettingsError(
            "expected package.module:function. For keep in lab/rules.py, write lab.rules:keep."
        )
    raise SettingsError(
        f"expected one of {', '.join(THRESHOLDS)}, or package.module:function.{nearest(name, THRESHOLDS)}"
    )


def load_filter(reference: str) -> Callable[[Any], Any]:
    """Import a function, from an installed package or the working folder, as its files are now."""
    use_current_sources(_sources(reference))
    try:
        function = import_attribute(*reference.split(":"))
    except (Exception, SystemExit) as error:
        raise SettingsError(f"The filter {reference} cannot be loaded: {describe_error(error)}") from error
    if not callable(function):
        raise SettingsError(f"The filter {reference} cannot be used: it is not a function.")
    return cast(Callable[[Any], Any], function)


def code_inputs(reference: str) -> list[Input]:
    """List the function's module and the user's modules that it imports, without running any of them."""
    return [replace(Input.of_file(each.path, "code"), version=each.sha256) for each in _sources(reference)]


def _sources(reference: str) -> list[Source]:
    search_working_folder()
    module = reference.partition(":")[0]
    try:
        sources = own_sources(module)
    except OSError as error:
        raise SettingsError(f"The filter {reference} cannot be loaded: {describe_error(error)}") from None
    if module not in (each.module for each in sources):
        raise SettingsError(
            f"The filter {reference} cannot be loaded: there is no file for the module {module} "
            "in the working folder or in an installed package."
        )
    return sources

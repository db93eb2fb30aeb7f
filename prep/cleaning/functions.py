"""The user's own functions: how a key names one, which files belong to it, and calling it on a batch."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from prep.core.errors import SettingsError, one_line
from prep.core.settings import text
from prep.core.user_code import (
    REFERENCE,
    Source,
    describe_error,
    import_attribute,
    own_sources,
    search_working_folder,
    use_current_sources,
)
from prep.stores.files import Input

T = TypeVar("T")
Entry = str | dict[str, Any]
"""A key's value: a function or a model alone, or a mapping with further keys."""


def is_reference(name: str) -> bool:
    return bool(REFERENCE.fullmatch(name)) and ".py:" not in name


def reference(value: Any) -> str:
    if not is_reference(name := text(value)):
        raise SettingsError(
            "expected package.module:function. For keep in lab/rules.py, write lab.rules:keep."
        )
    return name


def parse_function(value: Any) -> Entry:
    """Parse `package.module:function`, or a mapping of `function` and the function's keyword arguments."""
    if not isinstance(value, Mapping):
        return reference(value)
    if "function" not in value:
        raise SettingsError(
            "expected a function beside its arguments, as in {function: lab.rules:trim, lines: 2}"
        )
    entry = {str(name): each for name, each in value.items()} | {"function": reference(value["function"])}
    return entry if len(entry) > 1 else str(entry["function"])


@dataclass(frozen=True)
class UserFunction:
    reference: str
    role: str = "filter"
    """What messages call it."""
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, entry: Entry, role: str) -> "UserFunction":
        arguments = {"function": entry} if isinstance(entry, str) else dict(entry)
        return cls(arguments.pop("function"), role, arguments)

    def __str__(self) -> str:
        return f"The {self.role} {self.reference}"

    def inputs(self) -> list[Input]:
        """List the function's module and the user's modules that it imports, without running any of them."""
        return [replace(Input.of_file(each.path, "code"), version=each.sha256) for each in self._sources()]

    def load(self) -> Callable[..., Any]:
        """Import the function, from an installed package or the working folder, as its files are now."""
        use_current_sources(self._sources())
        try:
            function = import_attribute(*self.reference.split(":"))
        except (Exception, SystemExit) as error:
            raise SettingsError(f"{self} cannot be loaded: {describe_error(error)}") from error
        if not callable(function):
            raise SettingsError(f"{self} cannot be used: it is not a function.")
        return cast(Callable[..., Any], function)

    def caller(self, convert: Callable[[Any], T], expected: str) -> Callable[[Any], T]:
        """Load the function, and return one that gives it a RecordBatch and checks its answer.

        `convert` makes an array of the answer, or raises ValueError with what the answer is instead.
        """
        function = self.load()

        def call(batch: Any) -> T:
            try:
                answer = function(batch, **self.arguments)
            except (Exception, SystemExit) as error:
                raise SettingsError(f"{self} failed: {describe_error(error)}") from error
            try:
                if (count := len(cast(Any, values := convert(answer)))) != len(batch):
                    raise ValueError(f"{count:,} values for {len(batch):,} rows")
            except ValueError as error:
                raise SettingsError(
                    f"{self} returned {one_line(error)}.\nIt must return {expected}.{_definition(function)}"
                ) from None
            return values

        return call

    def _sources(self) -> list[Source]:
        search_working_folder()
        module = self.reference.partition(":")[0]
        try:
            sources = own_sources(module)
        except OSError as error:
            raise SettingsError(f"{self} cannot be loaded: {describe_error(error)}") from None
        if module not in (each.module for each in sources):
            raise SettingsError(
                f"{self} cannot be loaded: there is no file for the module {module} "
                "in the working folder or in an installed package."
            )
        return sources


def _definition(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"\nIt is defined in {code.co_filename}, line {code.co_firstlineno}." if code else ""

"""Reads a pickle as plain data. It imports nothing and calls nothing: classes and calls become placeholders."""

import io
import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prep.core.errors import InputError, one_line
from prep.core.untrusted import printable

MOST_BYTES = 1 << 28
MOST_OPERATIONS = 1 << 24
"""An operation makes at most one small object, so this bounds the memory too."""
_MOST_STACKED = 1 << 20
_MOST_MARKS = 1000
_LONGEST_KEY = 4096


class UnsupportedCheckpoint(InputError):
    """An intact file with content that prep does not read."""


class PickleCutOff(InputError):
    """The data ended before the pickle did."""


# Placeholders compare by identity and have no repr of their content, which may be cyclic or exponentially large.
@dataclass(slots=True, eq=False, repr=False)
class Global:
    """Stands for a class or a function."""

    module: str
    name: str


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """Stands for the result of calling `maker` with `arguments`, and for what the pickle then put into it."""

    maker: Any
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] | None = None
    elements: list[Any] | None = None

    @property
    def made_by(self) -> str:
        maker = self.maker
        return f"{maker.module}.{maker.name}" if isinstance(maker, Global) else "an unnamed class"


@dataclass(slots=True, eq=False, repr=False)
class Reference:
    """Stands for data outside the pickle, such as a tensor's storage."""

    id: Any


@dataclass(slots=True, eq=False, repr=False)
class OpaqueKey:
    """A dict key that is not hashed, since that could take any time."""

    value: Any


@dataclass(frozen=True, repr=False)
class Pickle:
    value: Any
    references: list[Reference]
    end: int
    """The offset after its last byte."""


def read_pickle(data: bytes, shown: str, start: int = 0, most_operations: int = MOST_OPERATIONS) -> Pickle:
    """Interpret the pickle at `start`. Raise InputError if it is damaged or passes a limit."""
    file, machine = io.BytesIO(data), _Machine()
    file.seek(start)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if count >= most_operations or len(machine.stack) > _MOST_STACKED:
                raise UnsupportedCheckpoint(
                    f"{shown} has a pickle that is too large: the limits are {most_operations:,} operations "
                    f"and {_MOST_STACKED:,} values on the stack."
                )
            _OPERATIONS[opcode.name](machine, argument)
        return Pickle(machine.stack.pop(), machine.references, file.tell())
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        if file.tell() >= len(data):
            raise PickleCutOff(f"{shown} has a pickle that is cut off or damaged.") from None
        cause = printable(one_line(error, 100)) if isinstance(error, ValueError) else "it is malformed"
        raise InputError(f"{shown} has a damaged pickle at byte {file.tell():,}: {cause}.") from None


def as_key(value: Any) -> Any:
    """Return a value as a dict key that is quick to hash and to compare."""
    kind = type(value)
    if (kind is str and len(value) <= _LONGEST_KEY) or (kind is int and abs(value) < 2**63):
        return value
    return value if kind is Instance else OpaqueKey(value)


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.references: list[Reference] = []

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def mark(self, _: None) -> None:
        if len(self.marked) >= _MOST_MARKS:
            raise ValueError(f"it nests more than {_MOST_MARKS:,} levels")
        self.marked.append(self.stack)
        self.stack = []

    def since_mark(self) -> list[Any]:
        values, self.stack = self.stack, self.marked.pop()
        return values

    def take(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise ValueError("an operation lacks its operands")
        values = self.stack[-count:]
        del self.stack[-count:]
        return values

    def remember(self, index: int | None) -> None:
        if index is not None and not 0 <= index < 2**32:
            raise ValueError("a memo index is out of range")
        self.memo[len(self.memo) if index is None else index] = self.stack[-1]

    def extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Instance):
            target.elements = target.elements or []
            target = target.elements
        if not isinstance(target, list):
            raise ValueError("it appends to something that is no list")
        target += values

    def set_items(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Instance):
            target.items = target.items or {}
            target = target.items
        if not isinstance(target, dict):
            raise ValueError("it sets an item of something that is no dict")
        target.update(zip(map(as_key, values[::2]), values[1::2], strict=True))

    def make_dict(self, _: None) -> None:
        values = self.since_mark()
        self.push({})
        self.set_items(values)

    def name(self, module: Any, name: Any) -> None:
        if not type(module) is type(name) is str:
            raise ValueError("the name of a class is no text")
        self.push(Global(module[:200], name[:200]))

    def call(self, maker: Any, arguments: Any, keywords: Any = None) -> None:
        if type(arguments) is not tuple:
            raise ValueError("the arguments of a call are no tuple")
        self.push(Instance(maker, arguments, keywords))

    def call_marked(self, name: str | None) -> None:
        values = self.since_mark()
        maker = Global(*name[:400].partition(" ")[::2]) if name else values.pop(0)
        self.call(maker, tuple(values))

    def build(self, _: None) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Instance):
            raise ValueError("it sets the state of something that is no object")
        self.stack[-1].state = state

    def refer(self, name: Any) -> None:
        self.references.append(reference := Reference(name))
        self.push(reference)


def _refuse_buffer(machine: _Machine, _: None) -> None:
    raise ValueError("it needs buffers from outside the file")


_TABLE: dict[str, Callable[[_Machine, Any], object]] = {
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT NONE STRING BINSTRING SHORT_BINSTRING "
    "BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8": _Machine.push,
    "PROTO FRAME STOP READONLY_BUFFER": lambda m, _: None,
    "NEXT_BUFFER": _refuse_buffer,
    "NEWTRUE": lambda m, _: m.push(True),
    "NEWFALSE": lambda m, _: m.push(False),
    # Sets are read as lists, so that their members are not hashed.
    "EMPTY_LIST EMPTY_SET": lambda m, _: m.push([]),
    "LIST FROZENSET": lambda m, _: m.push(m.since_mark()),
    "APPEND": lambda m, _: m.extend(m.take(1)),
    "APPENDS ADDITEMS": lambda m, _: m.extend(m.since_mark()),
    "EMPTY_TUPLE": lambda m, _: m.push(()),
    "TUPLE": lambda m, _: m.push(tuple(m.since_mark())),
    "TUPLE1": lambda m, _: m.push(tuple(m.take(1))),
    "TUPLE2": lambda m, _: m.push(tuple(m.take(2))),
    "TUPLE3": lambda m, _: m.push(tuple(m.take(3))),
    "EMPTY_DICT": lambda m, _: m.push({}),
    "DICT": _Machine.make_dict,
    "SETITEM": lambda m, _: m.set_items(m.take(2)),
    "SETITEMS": lambda m, _: m.set_items(m.since_mark()),
    "MARK": _Machine.mark,
    "POP": lambda m, _: m.stack.pop() if m.stack else m.since_mark(),
    "POP_MARK": lambda m, _: m.since_mark(),
    "DUP": lambda m, _: m.push(m.stack[-1]),
    "PUT BINPUT LONG_BINPUT MEMOIZE": _Machine.remember,
    "GET BINGET LONG_BINGET": lambda m, index: m.push(m.memo[index]),
    "GLOBAL": lambda m, name: m.name(*name.partition(" ")[::2]),
    "STACK_GLOBAL": lambda m, _: m.name(*m.take(2)),
    "EXT1 EXT2 EXT4": lambda m, code: m.name("copyreg", f"extension_{code}"),
    "REDUCE NEWOBJ": lambda m, _: m.call(*m.take(2)),
    "NEWOBJ_EX": lambda m, _: m.call(*m.take(3)),
    "INST OBJ": _Machine.call_marked,
    "BUILD": _Machine.build,
    "PERSID": _Machine.refer,
    "BINPERSID": lambda m, _: m.refer(m.stack.pop()),
}
_OPERATIONS = {name: operation for names, operation in _TABLE.items() for name in names.split()}

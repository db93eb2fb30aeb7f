"""Lists the values in a file of torch.save, and turns its pickled tensors into ones that are read on demand."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from prep.checkpoints.header import BITS, ByteSource, Tensor
from prep.checkpoints.readers.archives import (
    STORAGE_TYPES,
    Archive,
    Storage,
    Strided,
    damaged,
    extent,
    is_contiguous,
)
from prep.checkpoints.readers.pickles import (
    Global,
    Instance,
    OpaqueKey,
    Reference,
    UnsupportedCheckpoint,
    as_key,
)
from prep.checkpoints.readers.states import Entry, EntryKind, Path
from prep.core.untrusted import printable

_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
    "complex64": "C64",
    "bool": "BOOL",
} | {f"{sign}int{bits}": f"{sign.upper() or 'I'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_PARAMETERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
)
_WITH_TYPE = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_PLAIN = {"_rebuild_tensor": 4, "_rebuild_tensor_v2": 6, "_rebuild_tensor_v3": 7}
"""The functions that rebuild a view of a storage, and the position of their optional flags."""
_REFUSED = {
    "_rebuild_sparse_tensor": "a sparse tensor. Save it after to_dense()",
    "_rebuild_sparse_csr_tensor": "a sparse tensor. Save it after to_dense()",
    "_rebuild_qtensor": "a tensor of torch's own quantised types. Save it after dequantize()",
    "_rebuild_meta_tensor_no_storage": "a meta tensor, which has no values",
    "_rebuild_nested_tensor": "a nested tensor",
}
_MOST_DIMENSIONS = 64
_MOST_WRAPPERS = 4


def is_tensor(value: Any) -> bool:
    """Tell whether a placeholder stands for a torch tensor of any kind."""
    return isinstance(value, Instance) and (
        value.made_by.startswith("torch._utils._rebuild_") or value.made_by in (*_PARAMETERS, *_WITH_TYPE)
    )


def is_scalar(value: Instance) -> bool:
    arguments = _unwrapped(value).arguments
    return len(arguments) > 3 and isinstance(arguments[0], Reference) and arguments[2] == ()


def as_counts(value: Any) -> tuple[int, ...] | None:
    """Return a pickled tuple or torch.Size as a shape, strides or offsets, or None if it is no such thing."""
    if isinstance(value, Instance) and value.made_by == "torch.Size" and value.arguments:
        value = value.arguments[0]
    if not isinstance(value, tuple | list) or len(value) > _MOST_DIMENSIONS:
        return None
    return tuple(value) if all(type(n) is int and 0 <= n < 2**63 for n in value) else None


def safetensors_type(
    name: str, dtype: str, shape: tuple[int, ...], shown: str
) -> tuple[str, tuple[int, ...]]:
    """Return the safetensors type and shape for those of torch, which counts 4-bit floats in pairs."""
    if dtype not in _DTYPES or (_DTYPES[dtype] == "F4" and not shape):
        raise UnsupportedCheckpoint(
            f"{printable(name)} in {shown} is {printable(dtype)}, which safetensors cannot hold."
        )
    if math.prod(filter(None, shape)) >= 2**60:
        raise damaged(shown, f"{name} has an impossible shape")
    return _DTYPES[dtype], (*shape[:-1], 2 * shape[-1]) if _DTYPES[dtype] == "F4" else shape


def width_of(dtype: str) -> int:
    """Return the bytes that one of torch's elements takes."""
    return max(1, BITS[dtype] // 8)


def tensor_of(name: str, value: Instance, archive: Archive) -> Tensor:
    """Check a pickled tensor against its storage, and return it. Refuse any kind but a plain view."""
    call, where = _unwrapped(value), f"{printable(name)} in {archive.shown}"
    function, arguments = call.made_by.removeprefix("torch._utils."), call.arguments
    if function not in _PLAIN:
        raise UnsupportedCheckpoint(f"{where} is {_why_refused(function, arguments)}.")
    match arguments:
        case (
            Reference(id=("storage", Global(name=kind), str(key), _, _, *view)),
            int(offset),
            size,
            steps,
            *_,
        ):
            shape, strides = as_counts(size), as_counts(steps)
        case _:
            raise damaged(archive.shown, f"{name} has no storage")
    if shape is None or strides is None or len(shape) != len(strides) or offset < 0:
        raise damaged(archive.shown, f"{name} has an impossible shape, stride or offset")
    if any(arguments[_PLAIN[function] :]):
        raise UnsupportedCheckpoint(
            f"{where} is a conjugate or negated view. Save it after resolve_conj().resolve_neg()."
        )
    torch_type = STORAGE_TYPES.get(kind, (kind,))[0]
    if function == "_rebuild_tensor_v3":
        torch_type = (
            arguments[6].name if len(arguments) > 6 and isinstance(arguments[6], Global) else "untyped"
        )
    dtype, full_shape = safetensors_type(name, torch_type, shape, archive.shown)
    if (storage := archive.storages.get(key)) is None:
        raise damaged(archive.shown, f"the storage of {name} is missing")
    match view:
        case [(_, int(skipped), _)] if skipped >= 0:  # torch before 0.4 had views of storages
            offset += skipped
        case [] | [None]:
            pass
        case _:
            raise damaged(archive.shown, f"{name} has an impossible storage")
    return Tensor(name, dtype, full_shape, *_source(name, storage, width_of(dtype), offset, shape, strides))


def _source(
    name: str, storage: Storage, width: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[ByteSource, int]:
    if 0 in shape:
        return storage, 0
    if (offset + extent(shape, strides)) * width > storage.size:
        raise damaged(storage.shown, f"{name} reaches beyond the {storage.size:,} bytes of its storage")
    if is_contiguous(shape, strides):
        return storage, offset * width
    return Strided.of(storage, width, offset, shape, strides), 0


def _unwrapped(call: Instance) -> Instance:
    """Return the call that makes the data of a Parameter, or of a tensor with a class or attributes of its own."""
    for _ in range(_MOST_WRAPPERS):
        match call.arguments:
            case (Instance() as data, *_) if call.made_by in _PARAMETERS:
                call = data
            case (function, _, tuple(arguments), _) if call.made_by in _WITH_TYPE:
                call = Instance(function, arguments)
    return call


def _why_refused(function: str, arguments: tuple[Any, ...]) -> str:
    match arguments:
        case (Global(name="DTensor"), *_):
            return "one rank's part of a DTensor. Save the model with torch.distributed.checkpoint"
        case (Global(name=subclass), *_) if function == "_rebuild_wrapper_subclass":
            return f"a {printable(subclass)}, a subclass of tensor whose values only its own code can compute"
    return _REFUSED.get(function, f"made by {printable(function)}, which prep does not read")


_MOST_LEVELS = 400
"""Of any object. Python's own pickler stops at about this depth."""
_MOST_KEYS = 64
_MOST_NAME_BYTES = 1 << 27
"""For all paths together, since a dict that is shared many times over has exponentially many."""
_ENTRY_BYTES = 100


def entries_of(archive: Archive) -> list[Entry]:
    """Flatten the dicts and lists that hold tensors. Any other value is one entry."""
    if is_tensor(archive.value):
        raise UnsupportedCheckpoint(f"{archive.shown} holds one tensor without a name. Save it in a dict.")
    return list(_Walk(archive).entries(archive.value, ()))


class _Walk:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._known, self._room = archive, dict[int, bool](), _MOST_NAME_BYTES

    def entries(self, value: Any, path: Path) -> Iterator[Entry]:
        self._room -= _ENTRY_BYTES + sum(len(key) + 8 for key in path)
        if self._room < 0 or len(path) > _MOST_KEYS:
            raise UnsupportedCheckpoint(
                f"{self._archive.shown} has too many entries, or tensors below more than {_MOST_KEYS} keys."
            )
        if is_tensor(value):
            load = functools.partial(tensor_of, value=value, archive=self._archive)
            yield Entry(path, EntryKind.SCALAR if is_scalar(value) else EntryKind.TENSOR, load)
        elif not self._holds_tensors(value, 0):
            # Under a name such as `fc.weight`, an array is a weight that must not be dropped.
            lost = _is_array(value) and bool(path) and "." in path[-1]
            yield Entry(path, EntryKind.OTHER, self._refusal(path, "a numpy array") if lost else None)
        elif (children := _children(value)) is not None:
            for key, child in children:
                yield from self.entries(child, (*path, self._name(key)))
        elif isinstance(value, Reference):
            yield Entry(path, EntryKind.OTHER, self._refusal(path, "a bare storage"))
        else:
            module = isinstance(value.state, dict) and "_modules" in value.state
            what = "a whole pickled model" if module else "an object with tensors inside"
            refusal = self._refusal(path, f"{what} ({printable(value.made_by)})")
            # One level down, so that it can be chosen or left out as a dict can.
            yield Entry((*path, "*"), EntryKind.MODULE if module else EntryKind.TENSOR, refusal)

    def _refusal(self, path: Path, what: str) -> Any:
        def refuse(name: str) -> NoReturn:
            where = f"{printable('.'.join(path))} in " * bool(path) + self._archive.shown
            raise UnsupportedCheckpoint(
                f"{where} is {what}. Save a dict of tensors, such as model.state_dict()."
            )

        return refuse

    def _name(self, key: Any) -> str:
        if isinstance(key, OpaqueKey | Instance):
            return "<object>"
        return str(key).encode(errors="replace").decode()  # a lone surrogate is no UTF-8

    def _holds_tensors(self, value: Any, depth: int) -> bool:
        if isinstance(value, Reference) or is_tensor(value):
            return True
        if not isinstance(value, dict | list | tuple | Instance) or not value:
            return False
        if id(value) not in self._known:
            if depth > _MOST_LEVELS:
                raise UnsupportedCheckpoint(
                    f"{self._archive.shown} nests its values more than {_MOST_LEVELS} levels deep."
                )
            self._known[id(value)] = False  # which ends a cycle
            for part in _parts(value):
                if self._holds_tensors(part, depth + 1):
                    self._known[id(value)] = True
                    break
        return self._known[id(value)]


def _parts(value: dict[Any, Any] | list[Any] | tuple[Any, ...] | Instance) -> Iterable[Any]:
    if isinstance(value, Instance):
        return value.items, value.elements, value.arguments, value.state
    return value.values() if isinstance(value, dict) else value


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the keys and values of a dict or a list, or of a subclass of one."""
    match value:
        case dict():
            return value.items()
        case list() | tuple():
            return enumerate(value)
        case Instance(items=dict(items)):
            return items.items()
        case Instance(elements=list(elements)):
            return enumerate(elements)
        case Instance(made_by="collections.OrderedDict", arguments=(list(pairs),)):  # from Python 2
            if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                return ((as_key(key), item) for key, item in pairs)
    return None


def _is_array(value: Any) -> bool:
    return (
        isinstance(value, Instance) and value.made_by.startswith("numpy.") and "scalar" not in value.made_by
    )

"""Compiles loops with numba. Importing this takes a third of a second, so it is left to the work that needs it.

It loads cached code through numba's internals. The public `cache=True` adds half a second and 70 MB to every
process, which is a sixth of the CPU time of quantising 2 GB.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from prep.core import progress

F = TypeVar("F", bound=Callable[..., Any])


class _Cache(FunctionCache):  # type: ignore[misc]
    """Loads cached machine code without preparing numba's compiler.

    numba would, and that imports scipy and every installed extension: 0.6 s and 100 MB.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with contextlib.suppress(OSError):
            if (loaded := self._load_overload(signature, context)) is not None:
                return loaded
        progress.compiling.add(self)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        progress.compiling.discard(self)
        super().save_overload(signature, compiled)


def kernel(function: F) -> F:
    """Compile a function on first use. It releases the GIL, and its machine code is cached on disk."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    compiled._compilation_chain_init_hook = lambda: None  # it loads the extensions, as compiling does anyway
    with contextlib.suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
        compiled._cache = _Cache(function)
    return cast(F, compiled)


def inline(function: F) -> F:
    """Compile a small function into the kernels that call it, so that their loops can be vectorised."""
    return cast(F, numba.njit(inline="always", error_model="numpy")(function))


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask the processor to bring an element into its cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        address, number = builder.bitcast(item, ir.IntType(8).as_pointer()), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *map(number, (0, 3, 1))])  # to read, keep close, data
        return context.get_dummy_value()

    return numba.types.none(array, numba.types.int64), generate

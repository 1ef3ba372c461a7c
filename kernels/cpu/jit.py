"""How numba compiles the kernels.

Every compiled function in this folder has one of the five decorators below, which say who may call it and what it
may do. Compiling is slow, so `cache.py` keeps the machine code on disk for later starts.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import models, register_model
from numpy.typing import NDArray

from vsgl.kernels.cpu.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])
Array = NDArray[Any]
Pointer = Any  # This name is for annotations. In compiled code, `p[i]` and `p + i` mean what they do in C.


def _compiler(**options: bool) -> Callable[[Function], Function]:
    # Never add fastmath. It would let LLVM reorder sums, and batch invariance depends on their order.
    return cast(Callable[[Function], Function], numba.njit(error_model="numpy", **options))


def _cached_compiler(**options: bool) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        dispatcher: Any = _compiler(**options)(function)
        dispatcher._cache = KernelCache(function)  # This is where `cache=True` would put numba's own cache.
        return cast(Function, dispatcher)

    return decorate


# Python calls these two kinds. They release the GIL, so that another thread can notice meanwhile if the process's
# parent has died. In a `parallel_kernel`, the turns of a `prange` loop run on numba's threads.
kernel = _cached_compiler(nogil=True)
parallel_kernel = _cached_compiler(nogil=True, parallel=True)

# An `operation` is an entry of a step plan, which calls it by its address. It takes the numbers of a task and a thread,
# and then only integers, pointers, constants, and named tuples of those.
operation = _cached_compiler(no_cpython_wrapper=True, _nrt=False)

# Only compiled code calls these two kinds. Like operations they make no arrays, which spares them numba's reference
# counting. An `inlined` function is compiled into its caller, so its vectors can stay in registers.
routine = _compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
inlined = _compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, forceinline=True)


@dataclass(frozen=True)
class Constant:
    """An argument of an operation that is known at compile time. The operation is compiled once for each value."""

    value: Hashable


class ConstantType(numba.types.Type):  # type: ignore[misc]
    """numba's type for a `Constant`. An intrinsic reads its `value`, and at run time it is only a null pointer."""

    def __init__(self, value: Hashable) -> None:
        super().__init__(repr(value))
        self.value = value


register_model(ConstantType)(models.OpaqueModel)


# What an argument is: the type that it points to, the constant that it is, or None for an integer.
Kind = np.dtype[Any] | Constant | None


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind, Constant):
        return ConstantType(kind.value)
    return numba.int64 if kind is None else numba.types.CPointer(numba.from_dtype(kind))


def signature_of(function: Any, kinds: tuple[Kind, ...]) -> tuple[Any, ...]:
    """`kinds` has an entry for each argument after the task and the thread, or for each field of a named tuple."""
    types = iter([numba.int64, numba.int64, *map(_numba_type, kinds)])
    signature = []
    for parameter in inspect.signature(function.py_func).parameters.values():
        if fields := getattr(parameter.annotation, "_fields", None):
            # Left to itself, numba would make an array of a tuple whose fields have one type. ARM passes an array
            # in another way than its elements, so this asks for a struct.
            signature.append(numba.types.NamedTuple([next(types) for _ in fields], parameter.annotation))
        else:
            signature.append(next(types))
    assert next(types, None) is None
    return tuple(signature)


@cache
def address_of(function: Any, kinds: tuple[Kind, ...]) -> int:
    """Compile an operation for such arguments, and return the address at which it can be called as a C function."""
    signature = signature_of(function, kinds)
    function.compile(signature)
    compiled = function.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))

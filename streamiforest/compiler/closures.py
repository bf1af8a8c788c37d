"""Partial application of kernels, with the bound arguments stored in their native form.

Numba unboxes every array on every call, which for one event costs more than most kernels do. A
closure's arrays are unboxed once. A kernel can also call a closure, by its address, so that several
stages run in one call from Python and none is compiled twice. This uses Numba's private API.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, lower_builtin, models, register_model, type_callable, unbox

from streamiforest.compiler.dispatcher import KernelDispatcher

type CallTypes = tuple[Any, ...]
"""The Numba types of the parameters that are not bound."""


class Closure(partial[Any]):
    """A kernel with its leading arguments bound. It does not check the types of the others."""

    signature: Any  # the Numba types of the other parameters, and of the result
    address: int
    _leaves: Sequence[Any] = ()  # keeps the bound arrays and closures alive
    _memory: np.ndarray

    def __reduce__(self) -> Any:
        raise TypeError("a closure holds addresses, and cannot be copied")


def _raise_unbound(*arguments: Any) -> None:
    raise RuntimeError("a closure was called before it was created")


UNBOUND = Closure(_raise_unbound)
"""The placeholder for a closure that is created later."""


def get_call_types(*example_arguments: Any) -> CallTypes:
    """Return the types of `example_arguments`, for `create_closure`."""
    return tuple(map(numba.typeof, example_arguments))


def create_closure(
    kernel: Callable[..., Any],
    arguments: tuple[Any, ...],
    call_types: CallTypes,
    previous: Closure = UNBOUND,
) -> Closure:
    """Bind the leading `arguments` of a kernel that needs no reference counts.

    Parameters
    ----------
    arguments : tuple
        C-contiguous arrays, ints, floats, closures, and tuples of these. Arrays are not copied.
    previous : Closure, optional
        A closure of the same kernel. It is returned if it has the very same arguments.
    """
    leaves = _flatten_arguments(arguments)
    if [*map(id, leaves)] == [*map(id, previous._leaves)]:
        return previous
    if numba.config.DISABLE_JIT:
        closure = Closure(kernel, *arguments)
    else:
        key = kernel, call_types, *map(_describe_type, leaves)
        if key not in _entry_points:
            _entry_points[key] = _compile_entry_point(kernel, arguments, call_types)
        entry_point = _entry_points[key]
        words = [entry_point.address, *(word for leaf in leaves for word in _list_words(leaf))]
        memory = np.array(words, np.int64)
        closure = Closure(entry_point.function, address := memory.ctypes.data)
        closure._memory, closure.address = memory, address
        closure.signature = entry_point.signature
    closure._leaves = leaves
    return closure


def call_closure[Result](closure: Callable[..., Result], *arguments: Any) -> Result:
    """Call `closure` from a kernel."""
    return closure(*arguments)


class _EntryPoint(NamedTuple):
    function: Callable[..., Any]
    address: int
    signature: Any
    dispatcher: Any  # owns the machine code


_entry_points: dict[Hashable, _EntryPoint] = {}


def _flatten_arguments(arguments: tuple[Any, ...]) -> list[Any]:
    leaves = []
    for argument in arguments:
        if isinstance(argument, tuple):
            leaves += _flatten_arguments(argument)
        else:
            leaves.append(argument)
    return leaves


def _describe_type(leaf: Any) -> Hashable:
    """Identify the Numba type of `leaf`, much faster than `numba.typeof` does."""
    if isinstance(leaf, np.ndarray) and leaf.flags.c_contiguous:
        return leaf.dtype, leaf.ndim, leaf.flags.writeable
    if isinstance(leaf, Closure):
        return id(leaf.signature)  # hashing its record types is slow
    if type(leaf) in (int, float):
        return type(leaf).__name__
    raise TypeError(f"cannot bind {leaf!r}; expected a C-contiguous array, int, float or closure")


def _list_words(leaf: Any) -> tuple[int, ...]:
    """Return the native form of `leaf`. That of an array has no owner and no parent object."""
    if isinstance(leaf, np.ndarray):
        return 0, 0, leaf.size, leaf.itemsize, leaf.ctypes.data, *leaf.shape, *leaf.strides
    if isinstance(leaf, float):
        return struct.unpack("q", struct.pack("d", leaf))
    return (leaf.address if isinstance(leaf, Closure) else leaf,)


def _compile_entry_point(
    kernel: Any, arguments: tuple[Any, ...], call_types: CallTypes
) -> _EntryPoint:
    names = ", ".join(f"argument_{index}" for index in range(len(call_types)))
    source = f"def enter(memory, {names}): return kernel(*load_arguments(memory), {names})"
    namespace = {"__name__": kernel.__module__, "kernel": kernel, "load_arguments": _load_arguments}
    exec(source, namespace)  # Numba cannot cache a function whose parameters are `*arguments`
    function = namespace["enter"]
    function.__name__ = function.__qualname__ = f"enter_{kernel.__name__.lstrip('_')}"
    dispatcher = KernelDispatcher(function, False, kernel.targetoptions["nogil"])
    signature = _MemoryType(numba.typeof(arguments)), *call_types
    compiled = dispatcher.compile(signature)
    result = dispatcher.overloads[signature]
    address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    return _EntryPoint(compiled, address, result.signature.return_type(*call_types), dispatcher)


class _MemoryType(types.Type):  # type: ignore[misc]
    """The address of a closure's memory: its entry point's address, and then its arguments."""

    def __init__(self, argument_types: Any) -> None:
        self.argument_types = argument_types
        super().__init__(f"ClosureMemory({argument_types})")


class _ClosureType(types.Type):  # type: ignore[misc]
    """The same address, to a caller that knows only the parameters that are not bound."""

    def __init__(self, signature: Any) -> None:
        self.signature = signature
        super().__init__(f"Closure({signature})")


@register_model(_MemoryType)
@register_model(_ClosureType)
class _AddressModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, address_type: Any) -> None:
        super().__init__(manager, address_type, cgutils.intp_t)


@numba.extending.typeof_impl.register(Closure)  # type: ignore[untyped-decorator]
def _get_closure_type(closure: Closure, context: Any) -> Any:
    return _ClosureType(closure.signature)


@unbox(_MemoryType)  # type: ignore[untyped-decorator]
def _unbox_address(memory_type: Any, value: Any, unboxer: Any) -> Any:
    return NativeValue(unboxer.pyapi.long_as_longlong(value))


def _load_arguments(memory: Any) -> Any:
    """Return a closure's bound arguments. It exists only in kernels."""


type_callable(_load_arguments)(lambda _: lambda memory: memory.argument_types)


@lower_builtin(_load_arguments, _MemoryType)  # type: ignore[untyped-decorator]
def _emit_load_arguments(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer_type = context.get_data_type(signature.return_type).as_pointer()
    pointer = builder.inttoptr(builder.add(values[0], cgutils.intp_t(8)), pointer_type)
    return context.unpack_value(builder, signature.return_type, pointer)


@numba.core.typing.templates.infer_global(call_closure)
class _CallTemplate(numba.core.typing.templates.AbstractTemplate):  # type: ignore[misc]
    def generic(self, argument_types: Any, keywords: Any) -> Any:
        signature = argument_types[0].signature
        return signature.return_type(argument_types[0], *signature.args)


@lower_builtin(call_closure, _ClosureType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _emit_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    convention, result_type = context.call_conv, signature.return_type
    function_type = convention.get_function_type(result_type, signature.args)
    address = builder.load(builder.inttoptr(values[0], ir.PointerType(cgutils.intp_t)))
    function = builder.inttoptr(address, function_type.as_pointer())
    status, result = convention.call_function(
        builder, function, result_type, signature.args, values
    )
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result

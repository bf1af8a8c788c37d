"""Decorators that compile the package's Numba kernels and cache their machine code."""

from collections.abc import Callable
from typing import Any, cast

import numba

from streamiforest.compiler.dispatcher import KernelDispatcher


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use. Division by zero gives inf or NaN, as in NumPy."""
    return _create_kernel(function, counts_references=True)


def compile_without_refcounts[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compile_kernel`, for a kernel that allocates no array and needs no reference counts."""
    return _create_kernel(function, counts_references=False)


def compile_for_threads[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compile_without_refcounts`, but release the GIL, which adds to the cost of a call."""
    return _create_kernel(function, counts_references=False, releases_gil=True)


def bind_signature[Function: Callable[..., Any]](
    kernel: Function, *example_arguments: Any
) -> Function:
    """Return the machine code of `kernel` for the types of `example_arguments`.

    The result does not check the types of its arguments. For record arrays, that check takes as
    long as scoring an event.
    """
    if numba.config.DISABLE_JIT:
        return kernel
    return cast(Function, cast(Any, kernel).compile(tuple(map(numba.typeof, example_arguments))))


def _create_kernel[Function: Callable[..., Any]](
    function: Function, counts_references: bool, releases_gil: bool = False
) -> Function:
    if numba.config.DISABLE_JIT:
        return function
    return cast(Function, KernelDispatcher(function, counts_references, releases_gil))

"""Kernels that bind their signature on the first call."""

from collections.abc import Callable
from typing import Any, cast

from streamiforest.compiler.decorators import bind_signature


class BoundKernel[Function: Callable[..., Any]]:
    """A per-event kernel whose `call` skips Numba's type dispatch.

    Dispatch on record arrays costs more than most kernels do. Every later call must pass the
    types, dimensions and memory layouts of the first one: they are not checked.
    """

    def __init__(self, kernel: Function) -> None:
        def bind_and_call(*arguments: Any) -> Any:
            self.call = bind_signature(kernel, *arguments)
            return self.call(*arguments)

        self.call = cast(Function, bind_and_call)

"""Numba dispatchers that compile each kernel once. This uses Numba's private API."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import registry

from streamiforest.compiler.kernel_cache import KernelCache
from streamiforest.compiler.pipeline import CalleeCompiler, KernelCompiler


class KernelDispatcher(registry.CPUDispatcher):  # type: ignore[misc]
    """A cached kernel for calls from Python. Other kernels call its uncached IR instead."""

    def __init__(
        self, function: Callable[..., Any], counts_references: bool, releases_gil: bool
    ) -> None:
        options = {
            "nopython": True,
            "nogil": releases_gil,
            "error_model": "numpy",
            "no_cfunc_wrapper": True,
            "_nrt": counts_references,
        }
        self._callee = _CalleeDispatcher(
            function,
            targetoptions=options | {"no_cpython_wrapper": True, "forceinline": True},
            pipeline_class=CalleeCompiler,
        )
        super().__init__(function, targetoptions=options, pipeline_class=KernelCompiler)
        self._cache = KernelCache(self)

    @property
    def _numba_type_(self) -> Any:
        return self._callee._numba_type_


class _CalleeDispatcher(registry.CPUDispatcher):  # type: ignore[misc]
    """It is not specialized for constant arguments, which LLVM propagates when it inlines."""

    def get_call_template(self, argument_types: Any, keyword_types: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, argument_types)), keyword_types)

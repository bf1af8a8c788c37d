"""LLVM modules that are optimized once. This uses Numba's private API.

Numba optimizes every function and generates its machine code, and then does both again in each
caller that inlines it. Here a kernel that another one calls is only lowered to LLVM IR. The kernel
that Python calls inlines all its callees, and is then optimized as one function.
"""

import functools
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen, llvm_bindings


class CalleeLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The IR of one function, without its callees. It is neither optimized nor executed itself."""

    _linking_libraries: list[Any]

    def add_linking_library(self, library: Any) -> None:
        if library not in self._linking_libraries:
            super().add_linking_library(library)
            if isinstance(library, CalleeLibrary):
                for indirect_library in library._linking_libraries:
                    self.add_linking_library(indirect_library)

    def finalize(self) -> None:
        self._finalized = True

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        # This removes most instructions, so that there are fewer to link and inline.
        self._run_passes(module, "sroa", "simplify_cfg")

    def _get_module_for_linking(self) -> Any:
        return self._final_module

    def _run_passes(self, module: Any, *pass_names: str) -> None:
        pass_manager = llvm.create_new_module_pass_manager()
        for name in pass_names:
            getattr(pass_manager, f"add_{name}_pass")()
        pass_manager.run(module, self._create_pass_builder())

    def _create_pass_builder(self) -> Any:
        machine = _create_generic_machine(self._codegen._tm_features)
        return llvm_bindings.create_pass_builder(machine, opt=2, loop_vectorize=True)


class KernelLibrary(CalleeLibrary):
    """The machine code of a kernel that Python calls."""

    def finalize(self) -> None:
        # Numba's own functions are linked only if they are already referred to, so they are last.
        self._linking_libraries.sort(key=lambda library: not isinstance(library, CalleeLibrary))
        codegen.JITCodeLibrary.finalize(self)

    def _optimize_final_module(self) -> None:
        module = self._final_module
        for library in self._linking_libraries:
            if isinstance(library, CalleeLibrary):
                for function in library.get_defined_functions():
                    module.get_function(function.name).linkage = "internal"
        self._run_passes(module, "always_inliner", "refprune")
        pass_builder = self._create_pass_builder()
        pass_builder.getModulePassManager().run(module, pass_builder)


@functools.cache
def _create_generic_machine(features: str) -> Any:
    """Return a target with the host's instructions, but not its model's loop unrolling limits.

    For some models these are so high that they double the code, which is then no faster.
    """
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(features=features)

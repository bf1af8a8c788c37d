"""Numba's compiler pipeline, without the work that kernels do not need. This uses its private API.

A kernel may therefore not use `with`, inner functions, comprehensions or `literal_unroll`.
"""

import copy
import functools
import gc
from typing import Any

from numba.core import compiler, compiler_machinery, ir, typed_passes, untyped_passes

from streamiforest.compiler.libraries import CalleeLibrary, KernelLibrary
from streamiforest.compiler.lowering import KernelLowering
from streamiforest.compiler.scalar_builtins import REPLACEMENTS


class KernelCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """Compiles a kernel that Python calls."""

    def __init__(self, typing_context: Any, context: Any, library: Any, *arguments: Any) -> None:
        library = self._create_library(context.codegen())
        super().__init__(typing_context, context, library, *arguments)
        self.state.typingctx = _memoize_call_types(typing_context)

    def compile_extra(self, function: Any) -> Any:
        # The IR is many small objects that stay alive, so collections would only traverse them.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()

    def define_pipelines(self) -> list[Any]:
        pass_manager = compiler_machinery.PassManager("kernel")
        for compiler_pass in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            _ReplaceBuiltins,
            untyped_passes.DeadBranchPrune,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.InlineOverloads,
            # It inserts the statements that release references.
            *([typed_passes.IRLegalization] if self.state.flags.nrt else []),
            _LowerKernel,
            typed_passes.NoPythonBackend,
        ):
            pass_manager.add_pass(compiler_pass, compiler_pass.name())
        pass_manager.finalize()
        return [pass_manager]

    def _create_library(self, code_generator: Any) -> Any:
        library = KernelLibrary(code_generator, "kernel")
        library.enable_object_caching()
        return library


class CalleeCompiler(KernelCompiler):
    """Compiles a kernel that another one calls."""

    def _create_library(self, code_generator: Any) -> Any:
        # Without machine code there is no address at which to store the function's environment.
        code_generator = copy.copy(code_generator)
        code_generator.set_env = lambda name, environment: None
        return CalleeLibrary(code_generator, "callee")


@functools.cache
def _memoize_call_types(typing_context: Any) -> Any:
    """Return a context that types each call once, and not in every round of type inference."""
    signatures: dict[Any, Any] = {}

    def resolve_function_type(function: Any, argument_types: Any, keyword_types: Any) -> Any:
        key = function, tuple(argument_types), tuple(dict(keyword_types).items())
        if signatures.get(key) is None:
            signatures[key] = typing_context.resolve_function_type(
                function, argument_types, keyword_types
            )
        return signatures[key]

    memoizing_context = copy.copy(typing_context)
    memoizing_context.resolve_function_type = resolve_function_type
    return memoizing_context


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceBuiltins(compiler_machinery.FunctionPass):  # type: ignore[misc]
    _name = "replace_builtins"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                source = assignment.value
                if isinstance(source, ir.Global) and callable(source.value):
                    source.value = REPLACEMENTS.get(source.value, source.value)
        return True


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _LowerKernel(typed_passes.BaseNativeLowering):  # type: ignore[misc]
    _name = "lower_kernel"
    lowering_class = KernelLowering

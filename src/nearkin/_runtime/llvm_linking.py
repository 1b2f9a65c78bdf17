"""Faster compilation, by passing a kernel and all its callees to LLVM once, as one module.

Numba optimizes each function and generates its machine code, then does both again inside every caller. For functions
that only kernels call, that is half of the compile time. This uses Numba's private API, so `jit` treats it as optional.
"""

from operator import attrgetter
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.cpu import CPUTargetOptions
from numba.core.registry import CPUDispatcher, cpu_target

# If Numba has moved a private name, fail at import rather than in a later search.
attrgetter("_optimize_final_module", "_final_module", "_shared_module", "_codegen._tm", "enable_object_caching")(
    JITCodeLibrary(cpu_target.target_context.codegen(), "probe")
)
attrgetter("_optimize_functions", "_codegen._data_layout")(JITCodeLibrary(cpu_target.target_context.codegen(), "probe"))
attrgetter("_nrt", "no_cpython_wrapper", "no_cfunc_wrapper")(CPUTargetOptions)
attrgetter("create_pipeline_tuning_options", "create_pass_builder")(llvm)
attrgetter("define_pipelines")(Compiler)
attrgetter("get_call_template")(CPUDispatcher)


def _list_defined_functions(module: Any) -> list[Any]:
    return [function for function in module.functions if not function.is_declaration]


class _DeferredOptimizationLibrary(JITCodeLibrary):
    """A code library that leaves full optimization until the kernel is linked."""

    def _optimize_functions(self, module: Any) -> None:
        """Run only the level 1 function passes, which make the functions faster to copy into their callers."""
        module.data_layout = self._codegen._data_layout
        for function in _list_defined_functions(module):
            builder = llvm.create_pass_builder(self._codegen._tm, llvm.create_pipeline_tuning_options(speed_level=1))
            builder.getFunctionPassManager().run(function, builder)


class _CalleeLibrary(_DeferredOptimizationLibrary):
    """A code library that provides LLVM IR for its callers to link, and generates no machine code."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for function in _list_defined_functions(self._shared_module):
            if function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        for function in _list_defined_functions(self._final_module):
            function.linkage = "available_externally"  # No machine code is made for it here.


class _NoUnrollLibrary(_DeferredOptimizationLibrary):
    """A code library that optimizes at level 3, without loop unrolling, interleaving or auto-vectorization."""

    def _optimize_final_module(self) -> None:
        for function in _list_defined_functions(self._final_module):
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = "internal"  # So that unused arguments are dropped, and lone calls inlined.
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.loop_unrolling = options.loop_interleaving = options.loop_vectorization = False
        options.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _CustomLibraryCompiler(Compiler):
    """A Numba compiler that emits its code into an instance of `library_class`."""

    library_class: type

    def define_pipelines(self) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        return super().define_pipelines()


class _CalleeCompiler(_CustomLibraryCompiler):
    """A compiler that leaves optimization and code generation to the kernels that call the function."""

    library_class = _CalleeLibrary


class _NoUnrollCompiler(_CustomLibraryCompiler):
    """A compiler that leaves loops as written. Unrolling short loops only adds branch mispredictions."""

    library_class = _NoUnrollLibrary


CALLEE_OPTIONS = {"pipeline_class": _CalleeCompiler, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
NO_UNROLL_OPTIONS = {"pipeline_class": _NoUnrollCompiler}


def get_kernel_options(allocates: bool) -> dict[str, Any]:
    """Return `numba.njit` options that omit the C wrapper, and reference counting unless `allocates`."""
    return {"no_cfunc_wrapper": True, "_nrt": allocates}


def disable_literal_specialization(dispatcher: Any) -> None:
    """Make `dispatcher` compile once per argument type. Numba would recompile it and its callees for each literal."""
    get_template = dispatcher.get_call_template

    def get_unliteral_template(argument_types: Any, keyword_types: Any) -> Any:
        keyword_types = {name: types.unliteral(value_type) for name, value_type in dict(keyword_types).items()}
        return get_template(tuple(map(types.unliteral, argument_types)), keyword_types)

    dispatcher.get_call_template = get_unliteral_template

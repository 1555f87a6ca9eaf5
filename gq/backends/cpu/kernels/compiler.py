"""From a kernel's Python function to machine code.

Numba types and lowers the function. Its own back end is left out, because it serves only the host's
instruction set, and caches code in a way that needs Numba at each start.
"""

import importlib
import inspect
import re
from collections.abc import Callable, Hashable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock

from gq.backends.cpu.isa import Isa
from gq.backends.cpu.kernels.builder import I64
from gq.backends.cpu.kernels.intrinsics import record_type
from gq.backends.cpu.native import ENTRY, FLAT, OBJECT


class _Unoptimised(codegen.JITCodeLibrary):
    """Collects what Numba lowers, as it is."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def linked(self) -> Any:
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        return self._final_module


def machine_code(name: str, isa: Isa, parameters: tuple[Hashable, ...]) -> bytes:
    """An entry for `native`'s cache."""
    machine, module = _optimised(name, isa, parameters)
    is_x86_linux = machine.triple.startswith("x86_64") and "linux" in machine.triple
    if is_x86_linux and (image := _flat_image(machine, machine.emit_assembly(module.clone()))):
        return FLAT + image
    return OBJECT + bytes(machine.emit_object(module))


def _flat_image(machine: Any, text: str) -> bytes | None:
    """Code and constants assembled as one section, unless that leaves anything for a linker."""
    text = re.sub(r"\.section\s+\.rodata.*", ".text", text).replace(f".globl\t{ENTRY}", "")
    escaped = f".text\njmp {ENTRY}\n{text}".replace("\\", "\\5C").replace('"', "\\22")
    module = llvm.parse_assembly(f'module asm "{escaped}"')
    module.triple = machine.triple
    assembled = llvm.ObjectFileRef.from_data(machine.emit_object(module))
    sections = {section.name(): section.data() for section in assembled.sections()}
    return None if b".rela.text" in sections else bytes(sections[b".text"])


def assembly(name: str, isa: Isa, *parameters: Hashable) -> str:
    """A kernel's instructions, for an instruction set that this processor need not have."""
    machine, module = _optimised(name, isa, parameters)
    return str(machine.emit_assembly(module))


def _optimised(name: str, isa: Isa, parameters: tuple[Hashable, ...]) -> tuple[Any, Any]:
    family, factory = name.split(".")
    define = getattr(importlib.import_module(f"{__package__}.{family}"), factory)
    machine = _target_machine(isa)
    with global_compiler_lock:
        module = _lower(define(isa, *parameters))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels come vectorised and unrolled as they should be.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine, module


def _lower(function: Callable[..., None]) -> Any:
    """An LLVM module whose `ENTRY` has the C calling convention."""
    target = registry.cpu_target
    typing, context = target.typing_context, target.target_context
    hints = [p.annotation for p in inspect.signature(function).parameters.values()]
    arguments = tuple(types.int64 if hint is int else record_type(hint) for hint in hints)
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    library = _Unoptimised(context.codegen(), ENTRY)
    result = compiler.compile_extra(
        typing, context, function, arguments, types.none, flags, {}, library=library
    )
    wrapper = context.create_module(ENTRY)
    callee = context.declare_function(wrapper, result.fndesc)
    entry = ir.Function(wrapper, ir.FunctionType(ir.VoidType(), [I64] * len(hints)), ENTRY)
    entry.attributes.add("nounwind")
    entry.attributes.alignstack = 64  # or spilled vectors straddle cache lines
    builder = ir.IRBuilder(entry.append_basic_block())
    values = [
        value if hint is int else builder.inttoptr(value, context.get_value_type(kind))
        for value, hint, kind in zip(entry.args, hints, arguments, strict=True)
    ]
    context.call_conv.call_function(builder, callee, types.none, arguments, values)
    builder.ret_void()
    library.add_ir_module(wrapper)
    return library.linked()


def _target_machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    triple = llvm.get_process_triple()
    if isa.architecture and not triple.replace("arm64", "aarch64").startswith(isa.architecture):
        triple = f"{isa.architecture}-unknown-linux-gnu"
    features = list(isa.features)
    if isa.has_masks and 18 <= llvm.llvm_version_info[0] < 22:
        features.append("evex512")  # without which these versions stop at 256 bits
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu="x86-64-v3" if isa.is_x86 else "",
        features=",".join(f"+{feature}" for feature in features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )

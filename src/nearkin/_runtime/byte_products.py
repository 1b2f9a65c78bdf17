"""Sums of products of bytes, four to each 32-bit lane of a SIMD vector, with the CPU's own instruction if it has one.

    partial_sums = splat(np.int32(0), 16)
    for word in range(word_count):
        partial_sums = add_byte_products(partial_sums, load(biased, 16 * word, 16), load(signed, 16 * word, 16))
    sums = finish_byte_products(partial_sums)

Without VNNI, x86 keeps a partial sum as two wrapping int16: one for bytes 0 and 1, and one for bytes 2 and 3. So the
results are exact only if each of those two totals ends within ±MAX_HALF_SUM.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from nearkin._runtime.simd import (
    combine_adjacent_lanes,
    declare_function,
    define_lanewise_intrinsic,
    emit_add,
    emit_shuffle,
    get_cpu_features,
    vector_intrinsic,
)


class _Instruction(NamedTuple):
    """An LLVM intrinsic that multiplies bytes."""

    required_features: set[str]
    name: str
    lane_count: int
    """In 32-bit lanes."""
    operand_bits: int
    """The lane width that the intrinsic declares for its two byte operands."""
    sum_bits: int
    """32 if it adds four products to an accumulator operand; 16 if it returns sums of two products."""
    is_signed: bool = False
    """Whether its first byte operand is signed, like the second."""


_INSTRUCTIONS = (
    _Instruction({"+avx512bw", "+avx512vnni"}, "llvm.x86.avx512.vpdpbusd.512", 16, 32, 32),
    _Instruction({"+avx512bw"}, "llvm.x86.avx512.pmaddubs.w.512", 16, 8, 16),
    _Instruction({"+avx2", "+avxvnni"}, "llvm.x86.avx512.vpdpbusd.256", 8, 32, 32),
    _Instruction({"+avx2"}, "llvm.x86.avx2.pmadd.ub.sw", 8, 8, 16),
    _Instruction({"+dotprod"}, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, 8, 32, is_signed=True),
)
_CPU_FEATURES = set(get_cpu_features().split(","))
_INSTRUCTION = next((entry for entry in _INSTRUCTIONS if entry.required_features <= _CPU_FEATURES), None)
HAS_BYTE_PRODUCTS = _INSTRUCTION is not None
"""False if the portable form is used, which is no faster than products of int16."""
_SUM_BITS = _INSTRUCTION.sum_bits if _INSTRUCTION else 32
MAX_HALF_SUM = 2**15 - 1 if _SUM_BITS == 16 else 2**30 - 1
MAX_BYTE = 90 if _SUM_BITS == 16 else 127
"""The greatest magnitude of an operand. Above 90, a 16-bit sum of two products with the bias could saturate."""
BYTE_BIAS = 0 if _INSTRUCTION and _INSTRUCTION.is_signed else MAX_BYTE
"""What must be added to each byte of the first operand, which most CPUs read as unsigned."""


def _emit_bitcast(builder: Any, value: Any, lane_bits: int) -> Any:
    """Emit a reinterpretation of the integer vector `value` as lanes of `lane_bits` bits."""
    lane_count = value.type.count * value.type.element.width // lane_bits
    return builder.bitcast(value, ir.VectorType(ir.IntType(lane_bits), lane_count))


def _emit_widening(builder: Any, value: Any, lane_bits: int, *, is_signed: bool = True) -> Any:
    """Emit an extension, to int32, of each `lane_bits` bits of `value`."""
    lanes = _emit_bitcast(builder, value, lane_bits)
    return (builder.sext if is_signed else builder.zext)(lanes, ir.VectorType(ir.IntType(32), lanes.type.count))


def _emit_portable_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    products = builder.mul(_emit_widening(builder, left, 8, is_signed=False), _emit_widening(builder, right, 8))
    pair_sums = combine_adjacent_lanes(emit_add, builder, products)
    return builder.add(sums, combine_adjacent_lanes(emit_add, builder, pair_sums))


def _emit_native_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Emit `_INSTRUCTION` for each register's worth of lanes."""
    instruction = _INSTRUCTION
    assert instruction is not None
    if (lane_count := sums.type.count) > instruction.lane_count:
        lower, upper = (
            _emit_native_products(builder, *(emit_shuffle(builder, value, lanes) for value in (sums, left, right)))
            for lanes in (range(lane_count // 2), range(lane_count // 2, lane_count))
        )
        return emit_shuffle(builder, lower, range(lane_count), upper)
    sums = _emit_bitcast(builder, sums, instruction.sum_bits)
    operands = [_emit_bitcast(builder, value, instruction.operand_bits) for value in (left, right)]
    operands = [sums, *operands] if instruction.sum_bits == 32 else operands
    signature = ir.FunctionType(sums.type, [operand.type for operand in operands])
    result = builder.call(declare_function(builder.module, signature, instruction.name), operands)
    return result if instruction.sum_bits == 32 else _emit_bitcast(builder, builder.add(sums, result), 32)


@vector_intrinsic
def add_byte_products(typing_context: Any, partial_sums: Any, biased: Any, signed: Any) -> Any:
    """Add to each int32 lane the four products of the bytes of `biased` and of `signed`.

    The lane count must be at least 16.
    """
    emit: Callable[..., Any] = _emit_native_products if HAS_BYTE_PRODUCTS else _emit_portable_products
    return define_lanewise_intrinsic(emit, partial_sums, biased, signed)


@vector_intrinsic
def finish_byte_products(typing_context: Any, partial_sums: Any) -> Any:
    """Return the int32 sums that the `partial_sums` of `add_byte_products` represent."""

    def emit_operation(builder: Any, value: Any) -> Any:
        if _SUM_BITS == 32:
            return value
        return combine_adjacent_lanes(emit_add, builder, _emit_widening(builder, value, 16))

    return define_lanewise_intrinsic(emit_operation, partial_sums)

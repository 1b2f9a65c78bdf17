"""SIMD vectors for kernels. They are plain LLVM vectors, which LLVM splits into whatever registers the CPU has.

    total = splat(np.float32(0), 16)
    for index in range(0, len(values), 16):
        chunk = load(values, index, 16)
        total = fma(chunk, chunk, total)
    return reduce_sum(total)

A lane count is a constant power of two. Vectors support `+ - * / & >>` and `abs`; a scalar operand is cast to the
vector's type and broadcast. An `index` is a flat index into a C-contiguous array of any shape. Callers omit the
`typing_context` parameter of an intrinsic, which Numba supplies.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def get_cpu_features() -> str:
    """Return the LLVM feature string of the CPU that Numba compiles for, or "" if it is unknown."""
    if config.CPU_FEATURES is not None:
        return config.CPU_FEATURES
    try:
        return binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    except RuntimeError:  # LLVM cannot list them on every system.
        return ""


HAS_AVX512 = "+avx512bw" in get_cpu_features()
NATIVE_LANE_COUNT = 16 if HAS_AVX512 else 8
"""The number of 32-bit lanes to process at once on this CPU."""

_BIT, _BYTE, _INT32, _INT64 = map(ir.IntType, (1, 8, 32, 64))
vector_intrinsic = intrinsic(prefer_literal=True)


class Vector(types.Type):
    """The Numba type of a SIMD vector with `count` lanes of `dtype`."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"{dtype}x{count}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """The data model that lowers a `Vector` to an LLVM vector."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


def emit_shuffle(builder: Any, value: Any, lane_indices: Any, second: Any = None) -> Any:
    """Emit a shuffle that selects `lane_indices` from the concatenation of `value` and `second` (default `value`)."""
    shuffle_mask = ir.Constant(ir.VectorType(_INT32, len(lane_indices)), list(lane_indices))
    return builder.shuffle_vector(value, value if second is None else second, shuffle_mask)


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Emit a cast of the scalar `value` to every lane of the type `vector`. A vector of that type is unchanged."""
    if value_type == vector:
        return value
    zeros = ir.Constant(context.get_value_type(vector), None)
    first_lane = builder.insert_element(zeros, context.cast(builder, value, value_type, vector.dtype), _INT32(0))
    return emit_shuffle(builder, first_lane, [0] * vector.count)


def _emit_address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Vector) -> Any:
    """Emit a `vector` pointer to the flat `index` of `array`, bounds-checked if NUMBA_BOUNDSCHECK is set."""
    array = context.make_array(array_type)(context, builder, array)
    if config.BOUNDSCHECK:
        from numba.core.cgutils import do_boundscheck  # A private name, which only this check needs.

        for checked_index in index, builder.add(index, index.type(vector.count - 1)):
            do_boundscheck(context, builder, checked_index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [index]), context.get_value_type(vector).as_pointer())


def _is_float(value: Any) -> bool:
    """Return whether the LLVM vector `value` has floating-point lanes."""
    return not isinstance(value.type.element, ir.IntType)


def declare_function(module: Any, signature: Any, name: str) -> Any:
    """Return the function `name` of the LLVM `module`, declaring it if necessary."""
    return module.globals[name] if name in module.globals else ir.Function(module, signature, name)


def _emit_intrinsic_call(builder: Any, name: str, *values: Any) -> Any:
    """Emit a call of the intrinsic `llvm.<name>` on `values`, which share one vector type with its result."""
    llvm_type = values[0].type
    signature = ir.FunctionType(llvm_type, [llvm_type] * len(values))
    name = f"llvm.{name}.v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return builder.call(declare_function(builder.module, signature, name), values)


def _emit_comparison(builder: Any, relation: str, left: Any, right: Any) -> Any:
    """Emit a lanewise comparison, such as "<": signed for integers, and false for NaN."""
    return (builder.fcmp_ordered if _is_float(left) else builder.icmp_signed)(relation, left, right)


def _find_vector_type(*operands: Any) -> Vector | None:
    """Return the `Vector` type among the types `operands`, or None unless there is exactly one distinct one."""
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _make_lanewise_codegen(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a Numba codegen function that broadcasts scalar operands and calls `emit(builder, *vectors)`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _find_vector_type(*signature.args)
        assert vector is not None
        operands = zip(values, signature.args, strict=True)
        return emit(
            builder, *(_emit_broadcast(context, builder, value, value_type, vector) for value, value_type in operands)
        )

    return generate_code


def define_lanewise_intrinsic(emit: Callable[..., Any], *operands: Any, result_type: Any = None) -> Any:
    """Return the (signature, codegen) of an intrinsic that applies `emit`; None without a unique vector type."""
    vector = _find_vector_type(*operands)
    return vector and ((result_type or vector)(*map(types.unliteral, operands)), _make_lanewise_codegen(emit))


def _define_operator(functions: tuple[Any, ...], float_instruction: str, integer_instruction: str) -> None:
    """Overload the operators `functions` for vectors, with the named `IRBuilder` method for each lane type."""

    def emit_operation(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, float_instruction if _is_float(left) else integer_instruction)(left, right)

    for function in functions:
        type_callable(function)(lambda context: lambda left, right: _find_vector_type(left, right))
        for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *operands)(_make_lanewise_codegen(emit_operation))


_define_operator((operator.add, operator.iadd), "fadd", "add")
_define_operator((operator.sub, operator.isub), "fsub", "sub")
_define_operator((operator.mul, operator.imul), "fmul", "mul")
_define_operator((operator.truediv, operator.itruediv), "fdiv", "sdiv")
_define_operator((operator.and_,), "", "and_")
_define_operator((operator.rshift,), "", "ashr")
type_callable(abs)(lambda context: lambda value: _find_vector_type(value))


@lower_builtin(abs, Vector)
@_make_lanewise_codegen
def _emit_abs(builder: Any, value: Any) -> Any:
    return (
        _emit_intrinsic_call(builder, "fabs", value)
        if _is_float(value)
        else _emit_max(builder, value, builder.neg(value))
    )


def _emit_min(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(_emit_comparison(builder, "<", left, right), left, right)


def _emit_max(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(_emit_comparison(builder, ">", left, right), left, right)


def emit_add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right) if _is_float(left) else builder.add(left, right)


@vector_intrinsic
def load(typing_context: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Return a vector of the `lane_count` elements of `array` that begin at the flat `index`."""
    if not isinstance(lane_count, types.IntegerLiteral) or array.layout != "C":
        return None
    vector = Vector(array.dtype, lane_count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_address(context, builder, array, values[0], values[1], vector), align=1)

    return vector(array, types.intp, lane_count), generate_code


@vector_intrinsic
def store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to `array`, beginning at the flat `index`."""
    if array.dtype != vector.dtype or array.layout != "C":
        return None

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _emit_address(context, builder, array, values[0], values[1], vector), align=1)

    return types.void(array, types.intp, vector), generate_code


@vector_intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the element at the flat `index` of `array` into the CPU cache. `index` may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(data, [values[1]]), _BYTE.as_pointer())
        llvm_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        read_access, max_locality, data_cache = _INT32(0), _INT32(3), _INT32(1)
        function = declare_function(builder.module, llvm_type, "llvm.prefetch.p0")
        builder.call(function, [address, read_access, max_locality, data_cache])

    return types.void(array, types.intp), generate_code


@vector_intrinsic
def splat(typing_context: Any, value: Any, lane_count: Any) -> Any:
    """Return a vector with `value` in each of `lane_count` lanes."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    vector = Vector(types.unliteral(value), lane_count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(context, builder, values[0], vector.dtype, vector)

    return vector(vector.dtype, lane_count), generate_code


@vector_intrinsic
def to_vector(typing_context: Any, scalars: Any) -> Any:
    """Return a vector of the homogeneous tuple `scalars`."""
    vector = Vector(scalars.dtype, scalars.count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = ir.Constant(context.get_value_type(vector), None)
        for lane in range(vector.count):
            result = builder.insert_element(result, builder.extract_value(values[0], lane), _INT32(lane))
        return result

    return vector(scalars), generate_code


@vector_intrinsic
def to_tuple(typing_context: Any, vector: Any) -> Any:
    """Return the lanes of `vector` as a tuple."""
    tuple_type = types.UniTuple(vector.dtype, vector.count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = [builder.extract_element(values[0], _INT32(lane)) for lane in range(vector.count)]
        return context.make_tuple(builder, tuple_type, lanes)

    return tuple_type(vector), generate_code


@vector_intrinsic
def convert(typing_context: Any, vector: Any, scalar_type: Any) -> Any:
    """Convert each lane to `scalar_type`, such as `np.float64`. Floats are rounded to the nearest integer."""
    result = Vector(scalar_type.dtype, vector.count)
    is_wider = result.dtype.bitwidth > vector.dtype.bitwidth

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, llvm_type = values[0], context.get_value_type(result)
        if result == vector:
            return value
        if isinstance(result.dtype, types.Float):
            return ((builder.fpext if is_wider else builder.fptrunc) if _is_float(value) else builder.sitofp)(
                value, llvm_type
            )
        if _is_float(value):
            return builder.fptosi(_emit_intrinsic_call(builder, "rint", value), llvm_type)
        return (builder.sext if is_wider else builder.trunc)(value, llvm_type)

    return result(vector, scalar_type), generate_code


@vector_intrinsic
def fma(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, fused if the CPU supports it, so its last bit depends on the CPU."""
    return define_lanewise_intrinsic(
        lambda builder, *values: _emit_intrinsic_call(builder, "fmuladd", *values), left, right, addend
    )


@vector_intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    return define_lanewise_intrinsic(lambda builder, value: _emit_intrinsic_call(builder, "sqrt", value), vector)


@vector_intrinsic
def minimum(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the lanewise minimum; `right` where either is NaN."""
    return define_lanewise_intrinsic(_emit_min, left, right)


@vector_intrinsic
def maximum(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the lanewise maximum; `right` where either is NaN."""
    return define_lanewise_intrinsic(_emit_max, left, right)


@vector_intrinsic
def mask_less_equal(typing_context: Any, left: Any, right: Any) -> Any:
    """Return an int64 whose bit i is set if `left <= right` in lane i."""

    def emit_operation(builder: Any, left: Any, right: Any) -> Any:
        return builder.zext(
            builder.bitcast(_emit_comparison(builder, "<=", left, right), ir.IntType(left.type.count)), _INT64
        )

    return define_lanewise_intrinsic(emit_operation, left, right, result_type=types.int64)


@vector_intrinsic
def shift_lanes(typing_context: Any, previous: Any, vector: Any) -> Any:
    """Return `vector` shifted up by one lane, with the last lane of `previous` as its first."""

    def emit_operation(builder: Any, previous: Any, value: Any) -> Any:
        return emit_shuffle(builder, previous, range(value.type.count - 1, 2 * value.type.count - 1), value)

    return define_lanewise_intrinsic(emit_operation, previous, vector)


@vector_intrinsic
def reinterpret(typing_context: Any, vector: Any, scalar_type: Any) -> Any:
    """Return the bits of `vector` as lanes of `scalar_type`, whose size determines the lane count."""
    result = Vector(scalar_type.dtype, vector.count * vector.dtype.bitwidth // scalar_type.dtype.bitwidth)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(vector, scalar_type), generate_code


def combine_adjacent_lanes(combine: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Emit `combine` of the even and the odd lanes of `value`, which halves the lane count."""
    return combine(
        builder, *(emit_shuffle(builder, value, range(first_lane, value.type.count, 2)) for first_lane in (0, 1))
    )


def _combine_halves(combine: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Emit `combine` of the lower and the upper half of `value`, which halves the lane count."""
    half = value.type.count // 2
    return combine(
        builder, *(emit_shuffle(builder, value, range(first_lane, first_lane + half)) for first_lane in (0, half))
    )


@vector_intrinsic
def sum_pairs(typing_context: Any, vector: Any) -> Any:
    """Return a vector of half as many lanes, each the sum of two adjacent lanes."""
    return define_lanewise_intrinsic(
        partial(combine_adjacent_lanes, emit_add), vector, result_type=Vector(vector.dtype, vector.count // 2)
    )


@vector_intrinsic
def max_pairs(typing_context: Any, vector: Any) -> Any:
    """Return a vector of half as many lanes, each the maximum of two adjacent lanes."""
    return define_lanewise_intrinsic(
        partial(combine_adjacent_lanes, _emit_max), vector, result_type=Vector(vector.dtype, vector.count // 2)
    )


def _define_reduction(halve: Callable[..., Any], combine: Callable[..., Any], vector: Vector) -> Any:
    """Return the (signature, codegen) of an intrinsic that reduces `vector` to a scalar by repeating `halve`."""

    def emit_operation(builder: Any, value: Any) -> Any:
        while value.type.count > 1:
            value = halve(combine, builder, value)
        return builder.extract_element(value, _INT32(0))

    return define_lanewise_intrinsic(emit_operation, vector, result_type=vector.dtype)


@vector_intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes, by pairwise addition of adjacent lanes, which is identical on every CPU."""
    return _define_reduction(combine_adjacent_lanes, emit_add, vector)


@vector_intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    return _define_reduction(_combine_halves, _emit_max, vector)


@vector_intrinsic
def reduce_min(typing_context: Any, vector: Any) -> Any:
    return _define_reduction(_combine_halves, _emit_min, vector)


@vector_intrinsic
def count_trailing_zeros(typing_context: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit. `bits` must not be 0."""
    return types.int64(types.int64), lambda context, builder, _, values: builder.cttz(values[0], _BIT(1))


@vector_intrinsic
def count_set_bits(typing_context: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, values: builder.ctpop(values[0])

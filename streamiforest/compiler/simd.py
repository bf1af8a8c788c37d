"""A 16-lane SIMD vector type for kernels, so that each operation is one vector instruction.

Numba leaves loops this short scalar. LLVM maps these vectors to the registers that the processor
has. With the JIT off, vectors are NumPy arrays and the Python bodies below run.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANE_COUNT = 16

type Vector = Any
"""`LANE_COUNT` float32 or float64 values. Supports + - * / with a vector or scalar on the right."""


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, LANE_COUNT))


_FLOAT32, _FLOAT64 = _VectorType(types.float32), _VectorType(types.float64)
_INT32_LANES = ir.VectorType(cgutils.int32_t, LANE_COUNT)
_FLOAT32_LANES = ir.VectorType(ir.FloatType(), LANE_COUNT)


def _register_intrinsic[Function: Callable[..., Any]](
    infer_type: Any, emit_code: Any, first_type: Any = types.Any
) -> Callable[[Function], Function]:
    """Give a function its result type in a kernel, and the LLVM code that replaces a call."""

    def register_function(function: Function) -> Function:
        type_callable(function)(lambda _: infer_type)
        lower_builtin(function, first_type, types.VarArg(types.Any))(emit_code)
        return function

    return register_function


def _emit_address(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    """Address vector `index` of `array`. `index` is a sequence of no value or one."""
    array_type = signature.args[0]
    data = context.make_array(array_type)(context, builder, array).data
    lanes = context.get_value_type(_VectorType(array_type.dtype))
    return builder.gep(builder.bitcast(data, lanes.as_pointer()), index or [cgutils.intp_t(0)])


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_emit_address(context, builder, signature, values[0], values[1:]), align=4)


@_register_intrinsic(lambda array, index=0: _VectorType(array.dtype), _emit_load)
def load_vector(array: Any, index: int = 0) -> Vector:
    """Return row `index` of a contiguous array, viewed as rows of `LANE_COUNT` values."""
    return array.reshape(-1, LANE_COUNT)[index].copy()


def _emit_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = _emit_address(context, builder, signature, values[0], values[2:])
    builder.store(values[1], address, align=4)
    return context.get_dummy_value()


@_register_intrinsic(lambda array, vector, index=0: types.none, _emit_store)
def store_vector(array: Any, vector: Vector, index: int = 0) -> None:
    """Write `vector` where `load_vector` reads it."""
    array.reshape(-1, LANE_COUNT)[index] = vector


def _emit_load_pair(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    address = builder.gep(builder.bitcast(data, _INT32_LANES.as_pointer()), [values[1]])
    words = builder.load(address, align=2)
    low = builder.shl(words, ir.Constant(_INT32_LANES, [16] * LANE_COUNT))
    high = builder.and_(words, ir.Constant(_INT32_LANES, [-(2**16)] * LANE_COUNT))
    pair = builder.bitcast(low, _FLOAT32_LANES), builder.bitcast(high, _FLOAT32_LANES)
    return context.make_tuple(builder, signature.return_type, pair)


@_register_intrinsic(lambda array, index: types.UniTuple(_FLOAT32, 2), _emit_load_pair)
def load_bfloat16_pair(array: Any, index: int) -> tuple[Vector, Vector]:
    """Return two float32 vectors from row `index` of a uint16 array of shape (n, LANE_COUNT, 2)."""
    first, second = (array[index].T.astype(np.uint32) << 16).view(np.float32)
    return first, second


def _emit_gather(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, indices = (
        context.make_array(array_type)(context, builder, value).data
        for array_type, value in zip(signature.args, values, strict=True)
    )
    vector = ir.Constant(context.get_value_type(_FLOAT64), None)
    for lane in map(cgutils.int32_t, range(LANE_COUNT)):
        index = builder.zext(builder.load(builder.gep(indices, [lane])), cgutils.intp_t)
        vector = builder.insert_element(vector, builder.load(builder.gep(array, [index])), lane)
    return vector


@_register_intrinsic(lambda array, indices: _FLOAT64, _emit_gather)
def gather_elements(array: Any, indices: Any) -> Vector:
    """Return the elements of a contiguous float64 array at `LANE_COUNT` uint32 indices."""
    return array[indices]


def _emit_shift_in(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    # The empty assembly hides that this is a shift, for which LLVM does not select add-with-carry.
    bits, function_type = values[0], ir.FunctionType(values[0].type, [values[0].type])
    copy = builder.asm(function_type, "", "=r,0", [bits], side_effect=False)
    return builder.add(builder.add(copy, bits), builder.zext(values[1], bits.type))


@_register_intrinsic(lambda bits, bit: types.uint64, _emit_shift_in)
def shift_in_bit(bits: np.uint64, bit: bool) -> np.uint64:
    """Return `2 * bits + bit`. That is one instruction if `bit` is an unsigned comparison."""
    return bits + bits + np.uint64(bit)


def _emit_as_vector(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType
) -> Any:
    if isinstance(value_type, _VectorType):
        return value
    vector = ir.Constant(context.get_value_type(vector_type), None)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    vector = builder.insert_element(vector, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(_INT32_LANES, None))


def _register_elementwise[Function: Callable[..., Any]](
    emit_operation: Any,
) -> Callable[[Function], Function]:
    """Register a function of two vectors, or of a vector and a scalar."""

    def infer_type(left: Any, right: Any) -> Any:
        if isinstance(left, _VectorType) and (left == right or isinstance(right, types.Number)):
            return left
        return None

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type, right_type = signature.args
        right = _emit_as_vector(context, builder, values[1], right_type, vector_type)
        return emit_operation(builder, values[0], right)

    return _register_intrinsic(infer_type, emit_code, _VectorType)


_register_elementwise(ir.IRBuilder.fadd)(operator.add)
_register_elementwise(ir.IRBuilder.fsub)(operator.sub)
_register_elementwise(ir.IRBuilder.fmul)(operator.mul)
_register_elementwise(ir.IRBuilder.fdiv)(operator.truediv)


@_register_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
def select_minimum(left: Vector, right: Vector) -> Vector:
    """Return the minimum in each lane, or `right` where either is NaN."""
    return np.where(left < right, left, right)


@_register_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
def select_maximum(left: Vector, right: Vector) -> Vector:
    """Return the maximum in each lane, or `right` where either is NaN."""
    return np.where(left > right, left, right)


def _emit_select_present(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.select(builder.fcmp_ordered("ord", values[0], values[0]), *values[1:])


@_register_intrinsic(lambda values, if_present, if_missing: _FLOAT32, _emit_select_present)
def select_present(values: Vector, if_present: Vector, if_missing: Vector) -> Vector:
    """Return `if_missing` in the float32 lanes where `values` is NaN, else `if_present`."""
    return np.where(np.isnan(values), if_missing, if_present)


def _emit_add_product(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    function_type = ir.FunctionType(_FLOAT32_LANES, [_FLOAT32_LANES] * 3)
    name = f"llvm.fmuladd.v{LANE_COUNT}f32"
    multiply_add = cgutils.get_or_insert_function(builder.module, function_type, name)
    right = _emit_as_vector(context, builder, values[2], signature.args[2], _FLOAT32)
    return builder.call(multiply_add, [values[1], right, values[0]])


@_register_intrinsic(lambda addend, left, right: _FLOAT32, _emit_add_product)
def add_product(addend: Vector, left: Vector, right: Vector) -> Vector:
    """Return `addend + left * right` in float32, fused where the processor supports it."""
    return addend + left * right


def _emit_broadcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _emit_as_vector(context, builder, values[0], signature.args[0], signature.return_type)


@_register_intrinsic(lambda value: _FLOAT32, _emit_broadcast)
def broadcast_scalar(value: float) -> Vector:
    """Return a float32 vector with `value` in each lane."""
    return np.full(LANE_COUNT, value, np.float32)


@_register_intrinsic(lambda value: _FLOAT64, _emit_broadcast)
def broadcast_float64(value: float) -> Vector:
    """Return a float64 vector with `value` in each lane."""
    return np.full(LANE_COUNT, value, np.float64)


def _emit_to_float32(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.fptrunc(values[0], _FLOAT32_LANES)


@_register_intrinsic(lambda vector: _FLOAT32, _emit_to_float32)
def convert_to_float32(vector: Vector) -> Vector:
    """Round a float64 vector to float32."""
    return vector.astype(np.float32)


def _emit_log2(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    bits = builder.bitcast(values[0], _INT32_LANES)
    unbiased = builder.sub(bits, ir.Constant(_INT32_LANES, [127 << 23] * LANE_COUNT))
    scale = ir.Constant(_FLOAT32_LANES, [2.0**-23] * LANE_COUNT)
    return builder.fmul(builder.sitofp(unbiased, _FLOAT32_LANES), scale)


@_register_intrinsic(lambda vector: _FLOAT32, _emit_log2)
def approximate_log2(vector: Vector) -> Vector:
    """Return log2 of positive float32 lanes: exact at powers of two, and linear between them."""
    bits = vector.astype(np.float32).view(np.int32)
    return (bits - (127 << 23)).astype(np.float32) * 2.0**-23


def _emit_butterfly_sum(builder: Any, vector: Any, distance: int) -> Any:
    mask = ir.Constant(_INT32_LANES, [lane ^ distance for lane in range(LANE_COUNT)])
    return builder.fadd(vector, builder.shuffle_vector(vector, vector, mask))


def _emit_sum_groups(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    vector, group_size = values
    for distance in (1, 2, 4, 8):
        is_in_group = builder.icmp_signed(">", group_size, group_size.type(distance))
        vector = builder.select(is_in_group, _emit_butterfly_sum(builder, vector, distance), vector)
    return vector


@_register_intrinsic(lambda vector, group_size: _FLOAT32, _emit_sum_groups)
def sum_lane_groups(vector: Vector, group_size: int) -> Vector:
    """Return in each float32 lane the sum of its group. `group_size` is a power of two."""
    return vector.reshape(-1, group_size).sum(axis=1).repeat(group_size)


def _emit_sum_lanes(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    vector = values[0]
    for distance in (8, 4, 2, 1):
        vector = _emit_butterfly_sum(builder, vector, distance)
    return builder.fpext(builder.extract_element(vector, cgutils.int32_t(0)), ir.DoubleType())


@_register_intrinsic(lambda vector: types.float64, _emit_sum_lanes)
def sum_lanes(vector: Vector) -> float:
    """Return the sum of all float32 lanes, added in a fixed order."""
    for distance in (8, 4, 2, 1):
        vector = vector[:distance] + vector[distance:]
    return float(vector[0])

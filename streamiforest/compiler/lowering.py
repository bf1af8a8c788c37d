"""Shorter LLVM IR for the commonest operations in kernels. This uses Numba's private API.

Numba copies an array's descriptor to the stack for each subscript, and takes about 90 instructions
for a `range` loop. Generating these and optimizing them away was most of the compile time.
"""

import math
from collections import Counter
from typing import Any

from llvmlite import ir as llvm_ir
from numba import types
from numba.core import cgutils, ir, lowering

# The indices of fields in the native form of an array.
_ITEM_COUNT, _ITEM_SIZE, _DATA, _SHAPE, _STRIDES = range(2, 7)
_INT64 = llvm_ir.IntType(64)


class KernelLowering(lowering.Lower):  # type: ignore[misc]
    """Lowers integer subscripts, array fields, arithmetic and `range` loops itself.

    A method `_emit_OPERATION` lowers that kind of expression, or returns None to leave it to Numba.
    """

    def lower_inst(self, statement: Any) -> Any:
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            index = statement.index if isinstance(statement, ir.SetItem) else statement.index_var
            array_type, value_type = map(self.typeof, (statement.target.name, statement.value.name))
            if (
                self._count_free_axes(statement.target, index) == 0
                and value_type in types.number_domain
            ):
                value = self._cast_var(statement.value, array_type.dtype)
                address = self._compute_address(statement.target, index)
                return self.context.pack_value(self.builder, array_type.dtype, value, address)
        return super().lower_inst(statement)

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        emit_code = getattr(self, f"_emit_{expression.op}", None)
        result = emit_code(result_type, expression) if emit_code else None
        return super().lower_expr(result_type, expression) if result is None else result

    def lower_binop(self, result_type: Any, expression: Any, operator: Any) -> Any:
        signature = self.fndesc.calltypes[expression]
        if operator.__name__ in ("pow", "ipow") or not types.number_domain >= {*signature.args}:
            return super().lower_binop(result_type, expression, operator)
        variables = expression.lhs, expression.rhs
        operands = [*map(self._cast_var, variables, signature.args, strict=True)]
        result = self.context.get_function(operator, signature)(self.builder, operands)
        return self.context.cast(self.builder, result, signature.return_type, result_type)

    def _find_singly_assigned_variable(self) -> None:
        """Keep variables that have one assignment in registers, even if other blocks use them."""
        if self.context.enable_nrt:  # a reference may be released where it was never assigned
            super()._find_singly_assigned_variable()
            return
        assignment_counts: Counter[str] = Counter()
        for block in self.blocks.values():  # in the order of lowering
            for statement in block.body:
                # A use that is lowered before the assignment needs a stack slot, so it counts too.
                names = {variable.name for variable in statement.list_vars()}
                if isinstance(statement, ir.Assign):
                    assignment_counts[statement.target.name] += 1
                assignment_counts.update(name for name in names if name not in assignment_counts)
        self._singly_assigned_vars = {name for name, n in assignment_counts.items() if n == 1}
        self._blk_local_varmap: dict[str, Any] = {}

    def _emit_getitem(self, result_type: Any, expression: Any) -> Any:
        array = expression.value
        index = expression.index if expression.op == "getitem" else expression.index_var
        axis_count = self._count_free_axes(array, index)
        if axis_count == 0:
            element_type, address = (
                self.typeof(array.name).dtype,
                self._compute_address(array, index),
            )
            element = self.context.unpack_value(self.builder, element_type, address)
            return self.context.cast(self.builder, element, element_type, result_type)
        if axis_count is None or self.context.enable_nrt:
            return None
        return self._create_view(result_type, array, index)

    def _create_view(self, result_type: Any, array: Any, index: Any) -> Any:
        """Return `array[index]` as an array of the remaining axes. It has no owner."""
        builder, descriptor = self.builder, self.loadvar(array.name)
        view = llvm_ir.Constant(self.context.get_value_type(result_type), None)
        view = builder.insert_value(view, self._compute_address(array, index), _DATA)
        byte_count = self.context.get_abi_sizeof(self.context.get_data_type(result_type.dtype))
        item_count, item_size = cgutils.intp_t(1), cgutils.intp_t(byte_count)
        for axis in reversed(range(result_type.ndim)):
            source_axis = axis + self.typeof(array.name).ndim - result_type.ndim
            length = builder.extract_value(descriptor, [_SHAPE, source_axis])
            view = builder.insert_value(view, length, [_SHAPE, axis])
            view = builder.insert_value(view, builder.mul(item_count, item_size), [_STRIDES, axis])
            item_count = builder.mul(item_count, length)
        view = builder.insert_value(view, item_size, _ITEM_SIZE)
        return builder.insert_value(view, item_count, _ITEM_COUNT)

    def _emit_call(self, result_type: Any, expression: Any) -> Any:
        function = getattr(self.typeof(expression.func.name), "typing_key", None)
        if function not in (len, range) or expression.vararg:
            return None
        if function is len and isinstance(self.typeof(expression.args[0].name), types.Array):
            return self.builder.extract_value(self.loadvar(expression.args[0].name), [_SHAPE, 0])
        if result_type == types.range_state64_type:
            values = [self._cast_var(argument, types.int64) for argument in expression.args]
            start, stop = values[:2] if len(values) > 1 else (_INT64(0), values[0])
            step = values[2] if len(values) > 2 else _INT64(1)
            return cgutils.pack_struct(self.builder, (start, stop, step))
        return None

    def _emit_pair_first(self, result_type: Any, expression: Any) -> Any:
        pair_type = self.typeof(expression.value.name)
        if pair_type.first_type == result_type == types.int64:
            return self.builder.extract_value(self.loadvar(expression.value.name), 0)
        return None

    def _emit_pair_second(self, result_type: Any, expression: Any) -> Any:
        return self.builder.extract_value(self.loadvar(expression.value.name), 1)

    def _emit_static_getitem(self, result_type: Any, expression: Any) -> Any:
        record_type, name = self.typeof(expression.value.name), expression.index
        if not isinstance(record_type, types.Record):
            return self._emit_getitem(result_type, expression)
        if not isinstance(result_type, types.NestedArray):
            return None
        array_type = self.context.get_value_type(result_type)
        sizes = math.prod(result_type.shape), result_type.size
        fields = None, None, *sizes, None, result_type.shape, result_type.strides
        record, offset = self.loadvar(expression.value.name), record_type.offset(name)
        element_type = self.context.get_data_type(result_type.dtype)
        data = cgutils.get_record_member(self.builder, record, offset, element_type)
        return self.builder.insert_value(llvm_ir.Constant(array_type, fields), data, _DATA)

    def _emit_getiter(self, result_type: Any, expression: Any) -> Any:
        if self.typeof(expression.value.name) != types.range_state64_type:
            return None
        start, stop, step = cgutils.unpack_tuple(self.builder, self.loadvar(expression.value.name))
        next_value = cgutils.alloca_once_value(self.builder, start)
        return cgutils.pack_struct(self.builder, (next_value, stop, step, next_value))

    def _emit_iternext(self, result_type: Any, expression: Any) -> Any:
        if self.typeof(expression.value.name) != types.range_iter64_type:
            return None
        builder, iterator = self.builder, self.loadvar(expression.value.name)
        next_value, stop, step = cgutils.unpack_tuple(builder, iterator, 3)
        value = builder.load(next_value)
        builder.store(builder.add(value, step, flags=["nsw"]), next_value)
        is_valid = builder.select(
            builder.icmp_signed(">", step, step.type(0)),
            builder.icmp_signed("<", value, stop),
            builder.icmp_signed(">", value, stop),
        )
        return cgutils.pack_struct(builder, (value, is_valid))

    def _count_free_axes(self, array: Any, index: Any) -> int | None:
        """Return `array[index].ndim` for unchecked integer indices in C order, or else None."""
        array_type = self.typeof(array.name)
        if index is None or not isinstance(array_type, types.Array) or array_type.layout != "C":
            return None
        index_type = self.typeof(index.name)
        index_types = index_type if isinstance(index_type, types.BaseTuple) else [index_type]
        are_integers = all(isinstance(each, types.Integer) for each in index_types)
        if self.context.enable_boundscheck or not (len(index_types) and are_integers):
            return None
        return int(array_type.ndim - len(index_types))

    def _compute_address(self, array: Any, index: Any) -> Any:
        builder, descriptor = self.builder, self.loadvar(array.name)
        index_types, values = [self.typeof(index.name)], [self.loadvar(index.name)]
        if isinstance(index_types[0], types.BaseTuple):
            index_types, values = index_types[0], cgutils.unpack_tuple(builder, values[0])
        offset = None
        for axis, (index_type, value) in enumerate(zip(index_types, values, strict=True)):
            value = self.context.cast(builder, value, index_type, types.intp)
            length = builder.extract_value(descriptor, [_SHAPE, axis])
            if index_type.signed:
                value = builder.select(
                    cgutils.is_neg_int(builder, value), builder.add(value, length), value
                )
            offset = value if offset is None else builder.add(builder.mul(offset, length), value)
        for axis in range(len(values), self.typeof(array.name).ndim):
            offset = builder.mul(offset, builder.extract_value(descriptor, [_SHAPE, axis]))
        return builder.gep(builder.extract_value(descriptor, _DATA), [offset])

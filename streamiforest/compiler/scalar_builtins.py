"""`min`, `max` and `int` of numbers as inline instructions, with the results of Numba's versions.

Numba compiles a separate function for each combination of their argument types.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.typing import templates
from numba.extending import lower_builtin


def _create_builtin(name: str, infer_type: Any, emit_code: Any) -> Callable[..., Any]:
    """Return a function that exists only in kernels. Its arguments are cast to its result type."""

    def builtin(*arguments: Any) -> None: ...

    builtin.__name__ = builtin.__qualname__ = name

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = builtin

        def generic(self, argument_types: Any, keywords: Any) -> Any:
            if all(isinstance(each, types.Number | types.Boolean) for each in argument_types):
                result_type = infer_type(self.context, *argument_types)
                return result_type(*[result_type] * len(argument_types))
            return None

    templates.infer_global(builtin, types.Function(Template))
    lower_builtin(builtin, types.VarArg(types.Any))(emit_code)
    return builtin


def _create_extremum(name: str, comparison: Any) -> Callable[..., Any]:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compare = context.get_function(comparison, types.boolean(*signature.args[:2]))
        return functools.reduce(
            lambda best, value: builder.select(compare(builder, (value, best)), value, best), values
        )

    return _create_builtin(name, lambda context, *each: context.unify_types(*each), emit_code)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    min: _create_extremum("min", operator.lt),
    max: _create_extremum("max", operator.gt),
    int: _create_builtin(
        "int",
        lambda context, number: number if isinstance(number, types.Integer) else types.intp,
        lambda context, builder, signature, values: values[0],
    ),
}

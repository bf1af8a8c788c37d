"""Operations that the package lowers itself give the results of Python."""

import gc
import itertools
import math

import numpy as np
import pytest

from streamiforest.compiler.decorators import compile_without_refcounts

RECORD_DTYPE = np.dtype([("count", "i4"), ("matrix", "f4", (2, 3))], align=True)


def get_python_function(kernel):
    return getattr(kernel, "py_func", kernel)


@compile_without_refcounts
def hash_range(start, stop, step):
    digest = 0
    for value in range(start, stop, step):
        digest = (digest * 31 + value + 100) % 1_000_003
    return digest


@compile_without_refcounts
def swap_elements(records, flags, row, column):
    record = records[row]
    matrix = record["matrix"]
    matrix[row, column], matrix[0, -1] = matrix[0, -1], matrix[row, column]
    flags[column] = record["count"] > 0
    flags[np.uint64(0)] = not flags[1]
    return matrix.shape, matrix.size, matrix[1][2], matrix[row].strides, len(matrix[-1])


@compile_without_refcounts
def compute_extrema(integer, first, second):
    return min(first, second), max(first, second), max(integer, first, 0), int(integer / 2)


@compile_without_refcounts
def scale_value(value, factor):
    return value * factor


@compile_without_refcounts
def call_with_constants(value):
    return scale_value(value, 2) + scale_value(value, 3) + scale_value(value, value)


@compile_without_refcounts
def read_conditional_variable(values, is_used):
    if is_used:
        row = values[1]
    total = 0.0
    for i in range(2):
        if is_used:
            total += row[i, -1] * row.size
    return total


def test_variable_that_is_assigned_in_one_branch_keeps_its_value():
    values = np.arange(12.0).reshape(2, 2, 3)
    assert read_conditional_variable(values, True) == (8 + 11) * 6
    assert read_conditional_variable(values, False) == 0


def test_range_loops_match_python():
    for arguments in itertools.product((-3, 0, 4), (-5, 0, 4, 9), (-2, -1, 1, 3)):
        assert hash_range(*arguments) == get_python_function(hash_range)(*arguments)


def test_subscripts_match_numpy():
    for row, column in itertools.product(range(-2, 2), range(-3, 3)):
        records, flags = np.zeros(2, RECORD_DTYPE), np.zeros(3, bool)
        records["count"], records["matrix"] = (0, 1), np.arange(12).reshape(2, 2, 3)
        expected_records, expected_flags = records.copy(), flags.copy()
        expected = get_python_function(swap_elements)(expected_records, expected_flags, row, column)
        assert swap_elements(records, flags, row, column) == expected
        assert np.array_equal(records, expected_records)
        assert flags.tolist() == expected_flags.tolist()


@pytest.mark.parametrize("integer", [-7, 7])
def test_scalar_builtins_match_python(integer):
    for pair in itertools.product((-1.5, 2.5, math.nan), repeat=2):
        expected = get_python_function(compute_extrema)(integer, *pair)
        np.testing.assert_array_equal(compute_extrema(integer, *pair), expected)


def test_callee_is_compiled_once_for_all_constants():
    assert call_with_constants(5) == 50
    if hasattr(scale_value, "_callee"):  # absent with NUMBA_DISABLE_JIT
        assert len(scale_value._callee.signatures) <= 1  # 0 if the caller was cached
    assert gc.isenabled()

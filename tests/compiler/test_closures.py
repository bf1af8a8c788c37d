"""Kernels with bound arguments, called from Python and from other kernels."""

import copy
import gc
from typing import NamedTuple

import numpy as np
import pytest

from streamiforest.compiler.closures import call_closure, create_closure, get_call_types
from streamiforest.compiler.decorators import compile_without_refcounts

INDEX = get_call_types(0)


class Table(NamedTuple):
    matrix: np.ndarray
    offset: int


@compile_without_refcounts
def add_cell(totals, table, factor, row_index):
    totals[0]["total"] += table.matrix[row_index, -1] * factor + table.offset
    return totals[0]["total"]


@compile_without_refcounts
def call_each(closures, row_index):
    result = 0.0
    for closure in closures:
        result += call_closure(closure, row_index)
    return result


def create_arguments():
    totals = np.zeros(1, [("flag", "?"), ("total", "f8")])
    return totals, Table(np.arange(6.0).reshape(2, 3), -1), 0.5


def test_closure_updates_its_arrays_in_place():
    totals, table, factor = create_arguments()
    closure = create_closure(add_cell, (totals, table, factor), INDEX)
    assert closure(1) == 1.5
    table.matrix[0, 2] = 10
    assert closure(0) == totals["total"][0] == 5.5


def test_kernel_calls_closures_that_only_its_own_closure_keeps_alive():
    totals = create_arguments()[0]
    inner = [create_closure(add_cell, (totals, *create_arguments()[1:]), INDEX) for _ in range(3)]
    outer = create_closure(call_each, (tuple(inner),), INDEX)
    del inner
    gc.collect()
    _reused_memory = [np.full(size, np.nan) for size in range(1, 40)]
    assert outer(1) == 1.5 + 3 + 4.5
    assert totals["total"][0] == 4.5


def test_previous_closure_is_reused_only_for_the_same_arrays():
    totals, table, factor = create_arguments()
    closure = create_closure(add_cell, (totals, table, factor), INDEX)
    assert create_closure(add_cell, (totals, Table(*table), factor), INDEX, closure) is closure
    other_totals = totals.copy()
    create_closure(add_cell, (other_totals, table, factor), INDEX, closure)(1)
    assert (totals["total"][0], other_totals["total"][0]) == (0, 1.5)


@pytest.mark.parametrize("argument", [np.zeros((4, 4))[:, ::2], True, None])
def test_argument_without_a_native_form_is_refused(argument):
    with pytest.raises(TypeError, match="cannot bind"):
        create_closure(call_each, (argument,), INDEX)


def test_closure_cannot_be_copied():
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(create_closure(add_cell, create_arguments(), INDEX))

from collections import OrderedDict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from streamiforest.statistics.lru_table import ColumnGroup, LruHashTable, copy_slot, find_slot


def get_row(table, key, learn=True):
    table.reserve_slots(1)
    slot, source_slot = find_slot(table.slots, table.key_count, float(key), learn)
    copy_slot(table.arrays["values"], slot, source_slot)
    return table.arrays["values"][slot]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 12), st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), max_size=150))
def test_table_matches_an_ordered_dict_with_eviction(max_keys, steps):
    table, expected = LruHashTable(max_keys), OrderedDict()
    table.apply_columns(values=ColumnGroup(["count"], np.array(0.0)))
    for key, action in steps:
        if action == 0:
            table.restore_state(table.export_state())
        learn = action != 1
        row = get_row(table, key, learn)
        assert row[0] == expected.get(key, 0)
        row[0] += 1
        if learn:
            expected[key] = expected.pop(key, 0) + 1
            if len(expected) > max_keys:
                expected.popitem(last=False)
    state = table.export_state()
    assert state.keys.tolist() == list(expected)
    assert state.arrays["values"][:, 0].tolist() == list(expected.values())


def test_apply_columns_keeps_values_and_the_most_recent_keys_that_fit():
    table = LruHashTable(5000)
    table.apply_columns(values=ColumnGroup(["a", "b"], np.array(np.nan)))
    for key in range(5000):
        get_row(table, key)[:] = key, -key
    table.apply_columns(values=ColumnGroup(["c", "b"], np.array(np.nan)))
    np.testing.assert_array_equal(table.export_state().arrays["values"][7], [np.nan, -7])
    table.apply_columns(values=ColumnGroup(["b", *range(64)], np.array(np.nan)))
    retained = table.export_state().arrays["values"][:, 0]
    assert retained.tolist() == [-key for key in range(2500, 5000)]

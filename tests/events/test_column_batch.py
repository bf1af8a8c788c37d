from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streamiforest import EventError
from streamiforest.events.column_batch import ColumnBatch, read_arrow_values

RECORDS = [
    {
        "count": index,
        "amount": index / 4,
        "name": f"n{index}",
        "online": index % 2 == 0,
        "at": datetime(2024, 1, 1, index),
        "wait": timedelta(seconds=index),
        "geo": {"km": index} if index else None,
    }
    for index in range(5)
]
EXPECTED_RECORDS = [record | {"wait": record["wait"].total_seconds()} for record in RECORDS]


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_frame_is_a_sequence_of_records(create_frame):
    batch = ColumnBatch.from_frame(create_frame(RECORDS))
    assert list(batch) == batch.to_records() == EXPECTED_RECORDS
    assert (len(batch), batch[-1]) == (5, EXPECTED_RECORDS[-1])
    assert list(batch[1:3]) == EXPECTED_RECORDS[1:3]
    assert list(batch.select_rows([4, 0])) == [EXPECTED_RECORDS[4], EXPECTED_RECORDS[0]]
    assert batch.get_values("name") == ["n0", "n1", "n2", "n3", "n4"]
    assert batch.drop_column("name")[0].keys() == RECORDS[0].keys() - {"name"}


def test_arrow_buffers_are_read_from_the_slice_offset():
    column = pa.array([*range(11), None, 12])[9:]
    assert read_arrow_values(column, np.int64, -1).tolist() == [9, 10, -1, 12]


def test_pandas_intervals_stay_single_values():
    frame = pd.DataFrame({"bin": pd.cut([1, 7], [0, 5, 10])})
    assert ColumnBatch.from_frame(frame).get_values("bin") == [
        pd.Interval(0, 5),
        pd.Interval(5, 10),
    ]


def test_matrix_columns_are_named_by_index():
    assert ColumnBatch.from_matrix(np.arange(4).reshape(2, 2))[1] == {"x0": 2, "x1": 3}
    assert ColumnBatch.from_matrix(np.zeros(2, [("a", "f8")]))[1] == {"a": 0}


def test_invalid_shapes_are_rejected():
    with pytest.raises(EventError, match=r"shape \(events, fields\); got \(3,\)"):
        ColumnBatch.from_matrix(np.zeros(3))
    with pytest.raises(EventError, match=r"lengths \[1, 2\]"):
        ColumnBatch(["a", "b"], [[1], [1, 2]])

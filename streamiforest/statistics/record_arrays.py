"""Creation and remapping of the arrays that hold per-feature state."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from streamiforest.array_types import RecordArray


def create_records(
    shape: int | tuple[int, ...], dtype: np.dtype[Any], **values: Any
) -> RecordArray:
    """Create records whose fields have `values`. Other floats are NaN, and other integers 0."""
    records = np.zeros(shape, dtype)
    for name in dtype.names or ():
        records[name] = values.get(name, np.nan if dtype[name].base.kind == "f" else 0)
    return records


def remap_state[Array: np.ndarray](
    old_state: Array,
    old_keys: Sequence[Hashable],
    new_state: Array,
    new_keys: Sequence[Hashable],
    axis: int = 0,
) -> Array:
    """Copy the slices along `axis` whose keys both arrays have. Returns `new_state`."""
    old_indices = {key: index for index, key in enumerate(old_keys)}
    source, target = old_state.swapaxes(0, axis), new_state.swapaxes(0, axis)
    for index, key in enumerate(new_keys):
        if key in old_indices:
            target[index] = source[old_indices[key]]
    return new_state

"""NumPy arrays in MessagePack. A record array is stored field by field, under the field names."""

import math
from typing import Any

import msgspec
import numpy as np

from streamiforest.errors import SnapshotError

_DTYPE_CODES = {
    np.dtype(code).str
    for code in ("?", "i1", "u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "<f4", "<f8")
}


def pack_array(value: object) -> object:
    """Return `[dtype, shape, bytes]`, or for a record array `{"shape": ..., "fields": {...}}`."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        fields = {name: pack_array(value[name]) for name in value.dtype.names}
        return {"shape": value.shape, "fields": fields}
    if not isinstance(value, np.ndarray) or value.dtype.str not in _DTYPE_CODES:
        raise NotImplementedError(f"cannot store a value of type {type(value).__name__}")
    return value.dtype.str, value.shape, value.tobytes()


def unpack_array(packed: Any) -> np.ndarray:
    """Invert `pack_array`. Record arrays come back unaligned; pass them to `restore_array`."""
    if isinstance(packed, dict):
        shape = tuple(msgspec.convert(packed.get("shape"), list[int]))
        packed_fields = msgspec.convert(packed.get("fields"), dict[str, Any])
        fields = {name: unpack_array(field) for name, field in packed_fields.items()}
        if not fields or any(field.shape[: len(shape)] != shape for field in fields.values()):
            raise ValueError(f"a record array's fields do not match its shape {shape}")
        dtype = [(name, field.dtype, field.shape[len(shape) :]) for name, field in fields.items()]
        records = np.zeros(shape, dtype)
        for name, field in fields.items():
            records[name] = field
        return records
    code, dimensions, data = msgspec.convert(packed, tuple[str, list[int], bytes])
    if code not in _DTYPE_CODES or math.prod(dimensions) * np.dtype(code).itemsize != len(data):
        raise ValueError(f"{len(data)} bytes are not an array of dtype {code}, shape {dimensions}")
    return np.frombuffer(data, code).reshape(dimensions).copy()


def restore_array(name: str, target: np.ndarray, stored: np.ndarray) -> None:
    """Copy `stored` into `target`, which gives the expected shape, dtype and field names.

    Raises SnapshotError, naming `name`, on any mismatch.
    """
    expected_fields, stored_fields = target.dtype.names or (), stored.dtype.names or ()
    if set(expected_fields) != set(stored_fields):
        problem = f"has fields {stored_fields}; expected {expected_fields}"
    elif stored.shape != target.shape:
        problem = f"has shape {stored.shape}; expected {target.shape}"
    elif expected_fields:
        for field in expected_fields:
            restore_array(f"{name}.{field}", target[field], stored[field])
        return
    elif stored.dtype != target.dtype:
        problem = f"has dtype {stored.dtype}; expected {target.dtype}"
    else:
        target[...] = stored
        return
    raise SnapshotError(f"the snapshot is malformed: {name} {problem}")

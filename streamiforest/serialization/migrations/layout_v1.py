"""The row layout of format 1, which stored its arrays by position."""

from typing import Any

import numpy as np

from streamiforest.serialization.array_codec import unpack_array

_RENAMED_KINDS = {
    "own counter": "group_counter",
    "mismatch": "pair_residual",
    "flat": "constant_run",
    "hour": "hour_rarity",
    "season": "seasonal_residual",
    "drift": "seasonal_drift",
}
_HEAD_KINDS = ["time", "elapsed", *["unused"] * 8]
_ENTITY_KINDS = ("unused", "unused", "activity", "mismatch", "unused", "unused")


class LayoutV1:
    """The columns of a format 1 row, as format 2 feature keys."""

    def __init__(self, settings: dict[str, Any], fields: dict[str, Any]) -> None:
        names = sorted(fields, key=lambda name: (name.casefold(), name))
        keys = [_build_field_key(name, fields[name]) for name in names]
        numeric_kinds = "number", "counter", "group_counter"
        self.numbers = [key for kind in numeric_kinds for key in keys if key[0] == kind]
        self.categories = [key for key in keys if key[0] == "category"]
        entities, by = settings["entities"], [settings["by"]] * (settings["by"] is not None)
        self.fields = [
            *self.numbers,
            *self.categories,
            *(key for key in keys if key[0] == "presence"),
            *(migrate_feature_key("presence", name) for name in dict.fromkeys(entities + by)),
        ]
        self.keys = [migrate_feature_key(kind) for kind in _HEAD_KINDS + ["unused"] * len(entities)]
        self.keys += self.fields
        for entity in entities:
            self.keys += [migrate_feature_key(kind, entity) for kind in _ENTITY_KINDS]
            self._add_number_keys(["usual", "deviation"], entity)
        self._add_number_keys(["change", "level", "noise", "flat"] * settings["series"])
        for lag in range(1, min(settings["shingle"], 1000)):
            self._add_number_keys(["lag"], str(lag))
        self.keys.append(migrate_feature_key("hour"))
        self._add_number_keys(["expected", "season", "drift"])

    def _add_number_keys(self, kinds: list[str], qualifier: str = "") -> None:
        self.keys += [
            migrate_feature_key(kind, key[1], qualifier) for kind in kinds for key in self.numbers
        ]


def migrate_feature_key(kind: str, field: str = "", qualifier: str = "") -> tuple[Any, ...]:
    """Convert a format 1 key, whose `qualifier` was an entity field, a lag or a log scale."""
    entity_field = qualifier if kind in ("usual", "deviation") else ""
    lag = int(qualifier) if kind == "lag" else 0
    log_scale = float(qualifier) if kind == "number" and qualifier else 0.0
    return _RENAMED_KINDS.get(kind, kind), field, entity_field, lag, log_scale


def build_records(shape: tuple[int, ...], **fields: np.ndarray) -> np.ndarray:
    """Combine arrays, whose shapes start with `shape`, into one record array."""
    dtype = [(name, field.dtype, field.shape[len(shape) :]) for name, field in fields.items()]
    records = np.zeros(shape, dtype)
    for name, field in fields.items():
        records[name] = field
    return records


def split_last_axis(array: np.ndarray, *names: str, **widths: int) -> dict[str, np.ndarray]:
    """Name the slots of the last axis: one for each of `names`, then several for each width."""
    fields = {name: array[..., index] for index, name in enumerate(names)}
    start = len(names)
    for name, width in widths.items():
        fields[name], start = array[..., start : start + width], start + width
    return fields


def convert_to_records(array: np.ndarray, *names: str, **widths: int) -> np.ndarray:
    """Return `split_last_axis` as a record array."""
    return build_records(array.shape[:-1], **split_last_axis(array, *names, **widths))


def unpack_arrays(packed_arrays: list[Any]) -> list[np.ndarray]:
    """Unpack a list of stored arrays."""
    return [unpack_array(packed) for packed in packed_arrays]


def _build_field_key(name: str, field: dict[str, Any]) -> tuple[Any, ...]:
    kind = field["role"] if field["role"] in ("number", "counter", "category") else "presence"
    kind = "own counter" if kind == "counter" and field["per_owner"] else kind
    return migrate_feature_key(kind, name, repr(field["unit"]))

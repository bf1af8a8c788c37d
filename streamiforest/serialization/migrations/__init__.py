"""Migrations of older snapshots to the current format.

They work on decoded MessagePack trees and import no component, so that a later change to a
component cannot alter how a released format is read. Stored arrays arrive packed (see
`array_codec`); a migration may leave them so, or return NumPy arrays.
"""

from typing import Any

from streamiforest.errors import SnapshotError
from streamiforest.serialization.migrations import detector_v1, forest_v1

_MIGRATIONS = {
    ("detector", 1): detector_v1.migrate_detector_state,
    ("forest", 1): forest_v1.migrate_estimator_state,
}


def migrate_state(kind: str, version: int, state: Any) -> Any:
    """Convert the body of a `kind` snapshot from format `version` to the current format."""
    if (kind, version) not in _MIGRATIONS:
        raise SnapshotError(f"no release wrote a {kind!r} snapshot with format version {version}")
    try:
        return _MIGRATIONS[kind, version](state)
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise SnapshotError(f"the format {version} snapshot is malformed: {error!r}") from None

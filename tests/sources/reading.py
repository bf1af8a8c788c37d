"""Helpers for the readers' tests."""

from types import SimpleNamespace

from streamiforest.sources import ReadOptions, open_source


def read_input(directory, content, name="input", **options):
    """Write `content` to a file, and return all that `open_source` reads from it."""
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with open_source(str(path), ReadOptions(**options)) as source:
        batches = list(source.batches)
    rejections = sorted(rejection for batch in batches for rejection in batch.rejections)
    return SimpleNamespace(
        events=[event for batch in batches for event in batch.events],
        positions=[position for batch in batches for position in batch.positions],
        rejections=rejections,
        rejected=[rejection.position for rejection in rejections],
        notes=source.notes,
        columns=source.columns,
        time_field=source.time_field,
        by_field=source.by_field,
    )

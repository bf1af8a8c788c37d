"""Compiles or loads the kernels before the first request, by running a scratch detector."""

import random
from typing import Any

import msgspec

from streamiforest.detector import Detector
from streamiforest.settings import Settings

_EVENT_COUNT = 3000
_LABELLED_EVENT_COUNT = 900
_SINGLE_EVENT_COUNT = 50


def compile_kernels(settings: Settings) -> None:
    """Take a detector that has the same stages as `settings` through warm-up, alerts and labels."""
    field_settings = {
        "time": "time",
        "time_format": None,
        "event_id": "id" if settings.event_id else None,
        "entities": ["entity"] if settings.entities else [],
        "by": "key" if settings.by_fields else None,
        "directions": {"level": "high"} if settings.directions else {},
        **dict.fromkeys(("fields", "ignore", "suppress"), ()),
        "roles": {},
        "grace_period": 100,
        "window": 2048 if isinstance(settings.window, int) else "14d",
        "alert_rate": 0.05,
        "threshold": None,
    }
    detector = Detector.from_settings(
        Settings.read(msgspec.structs.asdict(settings) | field_settings)
    )
    generator = random.Random(0)
    events = [_generate_event(generator, index) for index in range(_EVENT_COUNT)]
    detector.process_many(events[:_LABELLED_EVENT_COUNT])
    # Enough labels of both kinds to fit the trees, which then explain later alerts.
    for event in events[:_LABELLED_EVENT_COUNT:4] if settings.event_id else ():
        detector.learn_label(event["id"], event["level"] > 6)
    detector.process_many(events[_LABELLED_EVENT_COUNT:-_SINGLE_EVENT_COUNT])
    for event in events[-_SINGLE_EVENT_COUNT:]:
        detector.evaluate_one(event)
        detector.process_many([event])
        if settings.event_id:
            detector.learn_label(event["id"], event["level"] > 10)
    detector.describe()


def _generate_event(generator: random.Random, index: int) -> dict[str, Any]:
    event = {
        "id": f"event-{index}",
        "time": 1_700_000_000 + 600 * index,  # Three weeks in all, for seasonal profiles.
        "entity": f"entity-{generator.randrange(20)}",
        "key": f"key-{index % 2}",
        "level": generator.gauss(5) * (100 if index % 499 == 0 or index == _EVENT_COUNT - 1 else 1),
        "size": generator.lognormvariate(3, 1),
        "total": 10 * index + generator.randrange(10),
        "kind": generator.choice("abc") if index % 701 else f"new-{index}",
    }
    # Fields that appear later change the layout, and are spread over several subspaces.
    extra_count = 0 if index < _EVENT_COUNT // 3 else 20
    return event | {f"extra_{number}": generator.gauss() for number in range(extra_count)}

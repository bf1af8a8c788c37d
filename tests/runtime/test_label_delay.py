import itertools
import random

import pytest

from streamiforest.runtime.label_delay import LabelSchedule

DELAY_SECONDS = 640.0


def collect_deliveries(times, batch_size):
    """Map each event's index to that of the first event that is scored after its label."""
    schedule, deliveries = LabelSchedule(DELAY_SECONDS), {}
    for ids in itertools.batched(range(len(times)), batch_size, strict=False):
        batch_times = [times[index] for index in ids]
        for index, labels in schedule.schedule_batch(batch_times, ids, [True] * len(ids)):
            deliveries |= {event_id: ids[index] for event_id, _ in labels}
    assert schedule.pending_count == len(times) - times.count(None) - len(deliveries)
    return deliveries


@pytest.mark.parametrize("wrong_time", [None, 0.0, 4e9])
def test_labels_arrive_soon_after_the_delay_and_never_before(wrong_time):
    rng = random.Random(0)
    true_times = [1e9 + index + rng.random() for index in range(3000)]
    times = [wrong_time if index % 500 in (100, 101) else t for index, t in enumerate(true_times)]
    deliveries = collect_deliveries(times, batch_size=1000)
    assert deliveries == collect_deliveries(times, batch_size=7)
    delays = [true_times[later] - true_times[index] for index, later in deliveries.items()]
    assert DELAY_SECONDS <= min(delays) <= max(delays) < 1.05 * DELAY_SECONDS
    assert len(deliveries) > 2300

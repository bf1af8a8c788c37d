import gzip
import itertools
from pathlib import Path

import pytest

from streamiforest import Detector, Settings, SettingsError
from streamiforest.runtime.processor import StreamCounts, StreamProcessor
from streamiforest.sources import RecordBatch, RejectedRecord
from tests.cli.conftest import generate_payments, generate_requests

FORMAT_1_SNAPSHOT = Path(__file__).parents[1] / "reference/snapshots_v1/default.state.gz"


def create_batch(events, start=0):
    return RecordBatch(list(events), range(start, start + len(events)))


def test_invalid_events_are_separated_in_input_order():
    events = generate_payments()
    mixed = [*events[:300], {"ts": "soon"}, *events[300:]]
    records = RecordBatch(mixed, range(1, 602), rejections=[RejectedRecord(700, "bad JSON", "{")])
    batch = StreamProcessor(Detector(time="ts")).process_batch(records)
    assert list(batch.verdicts) == Detector(time="ts").process_many(events)
    assert list(batch.records.events) == [mixed[index] for index in batch.input_indices] == events
    rejections = [(entry.position, entry.text) for entry in batch.records.rejections]
    assert rejections == [(301, '{"ts":"soon"}'), (700, "{")]
    assert len(records.rejections) == 1


@pytest.mark.parametrize("interval", [None, "5s"])
def test_results_are_independent_of_batch_size_and_restarts(interval):
    events = generate_requests(600)
    events[2500:2600] = [event | {"latency": 900.0} for event in events[2500:2600]]
    settings = Settings.read({"time": "ts", "by": "service"})
    expected = StreamProcessor.from_settings(settings, interval).process_batch(create_batch(events))
    processor = StreamProcessor.from_settings(settings, interval)
    verdicts, positions, totals = [], [], StreamCounts()
    for start, stop in itertools.pairwise([0, 1, 97, 1500, 2550, 2551, len(events)]):
        batch = processor.process_batch(create_batch(events[start:stop], start))
        verdicts += batch.verdicts
        positions += batch.records.positions
        totals += batch.counts
        processor = StreamProcessor.restore_state(processor.export_state())
    assert (verdicts, positions) == (list(expected.verdicts), list(expected.records.positions))
    assert totals.alert_count == sum(verdict.is_anomaly for verdict in verdicts) > 0
    assert totals.page_count == sum(verdict.severity > 0 for verdict in verdicts) > 0
    assert totals.warmup_count == sum(verdict.warming_up for verdict in verdicts) > 0


def test_format_1_snapshot_opens_as_a_processor():
    data = gzip.decompress(FORMAT_1_SNAPSHOT.read_bytes())
    assert (
        StreamProcessor.restore_state(data).export_state() == Detector.from_bytes(data).to_bytes()
    )


def test_checkpoint_with_all_stages_opens_as_a_detector():
    processor = StreamProcessor.from_settings(Settings.read({"time": "ts"}), "5s")
    processor.process_batch(create_batch(generate_requests(100)))
    processor.runner_state["test"] = {"offset": 7}
    data = processor.export_state()
    assert Detector.from_bytes(data).to_bytes() == data
    assert StreamProcessor.restore_state(data).detector.to_bytes() == processor.detector.to_bytes()
    assert StreamProcessor.restore_state(data).runner_state == {"test": {"offset": 7}}


def test_primed_template_is_copied_but_refused_with_an_interval():
    template = Detector(time="ts")
    template.process_many(generate_payments(5))
    processor = StreamProcessor.from_detector(template)
    processor.process_batch(create_batch(generate_payments(1)))
    assert (template.n_events, processor.detector.n_events) == (5, 6)
    with pytest.raises(SettingsError, match="has learned 5"):
        StreamProcessor.from_detector(template, "10s")


def test_single_events_give_the_results_of_a_batch():
    events, processor = generate_payments(), StreamProcessor(Detector())
    expected = StreamProcessor(Detector()).process_batch(create_batch(events))
    verdicts, ends = zip(*map(processor.process_event, events), strict=True)
    assert list(verdicts) == expected.verdicts
    assert list(itertools.chain(*ends)) == expected.ended_incidents != []
    assert processor.pop_deferred_counts() == expected.counts
    assert processor.pop_deferred_counts() == StreamCounts()

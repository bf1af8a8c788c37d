"""The validated configuration of a worker."""

from dataclasses import dataclass

from streamiforest.detector import Detector
from streamiforest.kafka.clients.protocols import Client
from streamiforest.kafka.decoding import RecordDecoder
from streamiforest.kafka.topics import TopicConfig
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.transforms.intervals import IntervalAggregator


@dataclass(frozen=True)
class WorkerConfig:
    client: Client
    topics: TopicConfig
    template: Detector | StreamProcessor
    """Copied for each partition. Changes to its decision settings reach all of them."""
    interval: str | None
    decoder: RecordDecoder
    label_decoder: RecordDecoder
    transactional_id: str | None
    envelope: bool
    record_time: bool
    starts_at_latest: bool
    max_poll_records: int
    snapshot_interval: float
    partition_keys: tuple[tuple[str, ...], ...]
    """Groups of fields. All events with the same values of a group must be in one partition."""
    rekey_fields: tuple[str, ...]
    """Empty if records are not repartitioned, or if all of them go to one partition."""
    allow_unkeyed: bool

    @property
    def is_template_trained(self) -> bool:
        template = self.template
        return (template if isinstance(template, Detector) else template.detector).n_events > 0

    @property
    def label_field(self) -> str | None:
        """The label of the backtest that trained the template. Live events may lack it."""
        return None if isinstance(self.template, Detector) else self.template.label_field

    def create_processor(self) -> StreamProcessor:
        """Return a processor with a copy of the template's detector."""
        if isinstance(self.template, Detector):
            return StreamProcessor.from_detector(self.template, self.interval)
        processor = StreamProcessor.from_detector(self.template.detector)
        if self.interval is not None:
            # The template's own aggregator would report the keys of other partitions as silent.
            aggregator = IntervalAggregator.from_settings(self.template.settings, self.interval)
            processor = StreamProcessor(processor.detector, aggregator)
        processor.label_field = self.label_field
        return processor

"""Checks the settings against the input topics, so that a mistake stops the worker early."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from streamiforest.errors import EventError, SettingsError
from streamiforest.kafka.clients.protocols import Partition, PartitionReader, Record
from streamiforest.kafka.config import WorkerConfig
from streamiforest.kafka.errors import KafkaError
from streamiforest.kafka.metrics import WorkerMetrics
from streamiforest.kafka.partition_state import PartitionState, score_events
from streamiforest.kafka.partitioning import measure_key_distributions, sample_topic
from streamiforest.kafka.topics import Topic
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.schema.validation import FieldError, list_named_fields, validate_field_names

logger = logging.getLogger("streamiforest.kafka")

_FIRST_KEY_CHECK_RECORDS = 250
_FIRST_FIELD_CHECK_RECORDS = 100


class InputValidator:
    """Repeats its checks at growing intervals, since a topic may be empty at start-up."""

    def __init__(
        self,
        config: WorkerConfig,
        topics: Mapping[str, Topic],
        reader: PartitionReader,
        metrics: WorkerMetrics,
    ) -> None:
        self._config = config
        self._topics = topics
        self._reader = reader
        self._metrics = metrics
        self._next_key_check = 0
        self._next_field_checks: dict[Partition, int] = {}
        self._validated_topics: set[str] = set()
        self._logged_messages: set[str] = set()

    def check_keys(self, record_count: int) -> None:
        """Raise KafkaError if a key is split over partitions. `record_count` paces the checks."""
        if record_count < self._next_key_check:
            return
        self._next_key_check = max(_FIRST_KEY_CHECK_RECORDS, 4 * record_count)
        config = self._config
        keys = [key for key in config.partition_keys if not set(key) & set(config.rekey_fields)]
        for name in config.topics.scored_inputs:
            if not keys or self._topics[name].partition_count == 1:
                continue
            sample = sample_topic(self._reader, self._topics[name])
            for distribution in measure_key_distributions(name, sample, keys, config.decoder):
                share = distribution.split_count / (distribution.repeated_count or 1)
                self._metrics.split_entities.labels(name, ",".join(distribution.fields)).set(share)
                if distribution.is_miskeyed and not config.allow_unkeyed:
                    raise KafkaError(
                        f"{distribution}. Set `rekey` to repartition the records first, "
                        "or `allow_unkeyed` to score them as they are"
                    )
                if distribution.is_split:
                    logger.warning("%s", distribution)

    def check_fields(self, state: PartitionState, is_end_of_input: bool = False) -> None:
        """Raise SettingsError if the settings do not fit the events, as with a mistyped field.

        One partition's oldest events may lack a field that others have. So a problem is fatal
        only if the latest records of every partition have it too.
        """
        record_count, name = state.progress.record_count, state.partition.topic
        next_check = self._next_field_checks.get(state.partition, _FIRST_FIELD_CHECK_RECORDS)
        if not state.processor or record_count < (1 if is_end_of_input else next_check):
            return
        self._next_field_checks[state.partition] = 2 * record_count
        has_problem = not _has_accepted_events(state.processor) or bool(
            self._find_fatal_problem(partial(state.processor.check_fields, is_end_of_input))
        )
        # A trained template has seen its fields, whether or not this topic has them.
        if not has_problem and (state.is_restored or name in self._validated_topics):
            return
        samples = []
        for records in sample_topic(self._reader, self._topics[name]).values():
            events, failures = self._config.decoder.decode_records(records)
            if len(failures) < len(records):
                samples.append((records, events, failures))
        batches = [[event for event in events if event is not None] for _, events, _ in samples]
        named_fields = list_named_fields(self._config.template.settings)
        if named_fields.get(label_field := self._config.label_field or "") == "ignore":
            del named_fields[label_field]
        problem = self._find_fatal_problem(partial(validate_field_names, named_fields, batches))
        if not problem and has_problem:
            problems = [self._run_trial(*sample) for sample in samples]
            problem = problems[0] if problems and all(problems) else None
        if problem:
            raise SettingsError(f"the topic {name!r}: {problem}")
        self._validated_topics.add(name)

    def _run_trial(
        self, records: list[Record], events: list[Any], failures: dict[int, EventError | None]
    ) -> str | None:
        """Score a sample with a new processor, and return its fatal problem, if there is one."""
        config = self._config
        processor = StreamProcessor.from_settings(config.template.settings, config.interval)
        processor.label_field = config.label_field
        processed = score_events(processor, records, events, failures, config.record_time)
        if _has_accepted_events(processor):
            return self._find_fatal_problem(partial(processor.check_fields, True))
        return f"none of its latest events can be scored: {processed.records.rejections[0].cause}"

    def _find_fatal_problem(self, check: Callable[[], None]) -> str | None:
        """Return the message of a fatal problem. Others are logged, once each."""
        try:
            check()
        except SettingsError as error:
            if not isinstance(error, FieldError) or error.is_fatal:
                return str(error)
            for message in set(str(error).splitlines()) - self._logged_messages:
                self._logged_messages.add(message)
                logger.warning("%s", message)
        return None


def _has_accepted_events(processor: StreamProcessor) -> bool:
    aggregator = processor.aggregator
    return bool(aggregator.event_count if aggregator else processor.detector.n_events)

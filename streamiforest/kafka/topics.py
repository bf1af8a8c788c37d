"""The topics that a worker uses: their names, their creation, and the records that they accept."""

import logging
import math
import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from streamiforest.errors import SettingsError
from streamiforest.kafka.clients.protocols import (
    MAX_RECORD_BYTES,
    REQUEST_TIMEOUT_SECONDS,
    Admin,
    Partition,
)
from streamiforest.kafka.errors import KafkaError, RetriableKafkaError

logger = logging.getLogger("streamiforest.kafka")

_DEFAULT_MAX_MESSAGE_BYTES = 1_048_588
_WEEK_MS = 7 * 86_400_000
_VERDICT_RESERVE_BYTES = 64 * 2**10
# The active segment is never compacted, and a restore reads every tombstone that is retained.
_STATE_TOPIC_CONFIG = {
    "cleanup.policy": "compact",
    "segment.bytes": str(50 * 2**20),
    "delete.retention.ms": "3600000",
}


@dataclass(frozen=True)
class TopicConfig:
    """The names of a worker's topics, as `KafkaWorker` takes them."""

    group: str
    inputs: tuple[str, ...]
    scored: str | None
    anomalies: str | None
    normal: str | None
    incidents: str | None
    dead_letter: str | None
    state_topic: str | None
    labels: str | None
    rekey: bool

    def __post_init__(self) -> None:
        if not self.group:
            raise SettingsError("name the consumer group with `group`")
        if not self.inputs:
            raise SettingsError("name a topic to read with `input`")
        if not self.outputs:
            raise SettingsError("name an output: `scored`, `anomalies`, `normal` or `incidents`")
        written = [*self.outputs, *set(map(self.get_dead_letter_topic, self.inputs)), self.state]
        written += self.rekeyed.values()
        labels = [] if self.labels is None else [self.labels]
        for name, use_count in Counter([*self.inputs, *labels, *written]).items():
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
                raise SettingsError(
                    f"{name!r} is not a topic name: use up to 249 letters, digits, '.', '_' and '-'"
                )
            if name in self.inputs and name in written:
                raise SettingsError(f"{name!r} is both an input and an output, which would loop")
            if use_count > 1:
                raise SettingsError(f"{name!r} is named twice; each purpose needs its own topic")

    @property
    def outputs(self) -> list[str]:
        names = (self.scored, self.anomalies, self.normal, self.incidents)
        return [name for name in names if name is not None]

    @property
    def state(self) -> str:
        return self.state_topic or f"{self._prefix}.streamiforest-state"

    @cached_property
    def rekeyed(self) -> dict[str, str]:
        """By input, the topic through which its records are repartitioned before scoring."""
        return {name: f"{self._prefix}.{name}.rekeyed" for name in self.inputs if self.rekey}

    @property
    def scored_inputs(self) -> list[str]:
        """The topics whose partitions have detectors."""
        return list(self.rekeyed.values() or self.inputs)

    def get_dead_letter_topic(self, topic: str) -> str:
        original = {rekeyed: name for name, rekeyed in self.rekeyed.items()}.get(topic, topic)
        return self.dead_letter or f"{original}.dead-letter"

    @property
    def _prefix(self) -> str:
        return re.sub(r"[^A-Za-z0-9._-]", "_", self.group)


@dataclass(frozen=True)
class Topic:
    """A topic as the cluster describes it. Where `config` is hidden, Kafka's defaults apply."""

    name: str
    partition_count: int
    config: Mapping[str, str]

    @property
    def partitions(self) -> list[Partition]:
        return [Partition(self.name, number) for number in range(self.partition_count)]

    @cached_property
    def max_bytes(self) -> int:
        """The size limit of a record batch, after compression."""
        limit = int(self.config.get("max.message.bytes", _DEFAULT_MAX_MESSAGE_BYTES))
        return min(limit, MAX_RECORD_BYTES)

    @cached_property
    def is_compacted(self) -> bool:
        return "compact" in self.config.get("cleanup.policy", "")

    def select_partition(self, number: int) -> Partition:
        """Return the partition for any integer, modulo the partition count."""
        return Partition(self.name, number % self.partition_count)

    def find_rejection_cause(self, size: int, has_key: bool, timestamp: int) -> str | None:
        """Return why the broker would reject such a record, or None if it would accept it."""
        if size > self.max_bytes:
            return f"{size:,} bytes is too large for {self.name}, which takes {self.max_bytes:,}"
        if not has_key and self.is_compacted:
            return f"the record has no key, which the compacted topic {self.name} needs"
        max_age_ms, max_lead_ms = self._timestamp_tolerances
        if timestamp >= 0 and not -max_age_ms <= timestamp - time.time() * 1000 <= max_lead_ms:
            return f"the timestamp {timestamp} is outside the range that {self.name} accepts"
        return None

    @cached_property
    def _timestamp_tolerances(self) -> list[float]:
        config = self.config if self.config.get("message.timestamp.type") == "CreateTime" else {}
        names = ("message.timestamp.before.max.ms", "message.timestamp.after.max.ms")
        return [float(config.get(name, math.inf)) for name in names]


def prepare_topics(admin: Admin, names: TopicConfig, rekey_to_one: bool) -> dict[str, Topic]:
    """Describe all of a worker's topics, and create any that is missing, except an input."""
    topics = {name: describe_input(admin, name) for name in names.inputs}
    max_count = max(topic.partition_count for topic in topics.values())
    output_config = _derive_output_config(list(topics.values()))
    required = dict.fromkeys(names.outputs, (max_count, output_config))
    required |= {names.get_dead_letter_topic(name): (1, output_config) for name in names.inputs}
    for name, rekeyed in names.rekeyed.items():
        required[rekeyed] = (1 if rekey_to_one else topics[name].partition_count, output_config)
    if names.labels:
        required[names.labels] = (1, output_config)
    required[names.state] = (max_count, _STATE_TOPIC_CONFIG)
    for name, (count, config) in required.items():
        topics[name] = _describe_topic(admin, name) or _create_topic(admin, name, count, config)
    _validate_state_topic(topics[names.state])
    return topics


def describe_input(admin: Admin, name: str) -> Topic:
    """Describe a topic that must exist."""
    if not (topic := _describe_topic(admin, name)):
        raise KafkaError(f"the input topic {name!r} does not exist")
    return topic


def _validate_state_topic(topic: Topic) -> None:
    policy = topic.config.get("cleanup.policy", "compact")
    limits = {topic.config.get(name) for name in ("retention.ms", "retention.bytes")}
    if "compact" not in policy or ("delete" in policy and limits != {"-1"}):
        raise KafkaError(
            f"the state topic {topic.name!r} needs cleanup.policy=compact; "
            f"with cleanup.policy={policy}, retention would delete saved detectors"
        )


def _derive_output_config(inputs: list[Topic]) -> dict[str, str]:
    """Records keep their size and timestamp, so outputs need the inputs' limits or higher."""
    max_bytes = max(topic.max_bytes for topic in inputs) + _VERDICT_RESERVE_BYTES
    config = {"cleanup.policy": "delete", "max.message.bytes": str(max_bytes)}
    if all("retention.ms" in topic.config for topic in inputs):
        retentions = [int(topic.config["retention.ms"]) for topic in inputs]
        config["retention.ms"] = str(-1 if -1 in retentions else max(*retentions, _WEEK_MS))
    return config


def _describe_topic(admin: Admin, name: str) -> Topic | None:
    try:
        partition_count = admin.count_partitions(name)
    except KafkaError as error:
        raise type(error)(f"cannot look up the topic {name!r}: {error}") from None
    return Topic(name, partition_count, admin.get_config(name)) if partition_count else None


def _create_topic(admin: Admin, name: str, count: int, config: Mapping[str, str]) -> Topic:
    try:
        admin.create_topic(name, count, config)
    except RetriableKafkaError:
        raise
    except KafkaError as error:
        settings = ", ".join(f"{key}={value}" for key, value in config.items())
        raise KafkaError(
            f"the topic {name!r} does not exist and cannot be created ({error}). "
            f"Create it with {count} partition(s) and {settings}"
        ) from None
    logger.info("created the topic %s with %d partition(s)", name, count)
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while not (topic := _describe_topic(admin, name)):
        if time.monotonic() > deadline:
            raise RetriableKafkaError(f"the new topic {name!r} is not in the cluster's metadata")
        time.sleep(0.05)
    return topic

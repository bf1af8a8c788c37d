"""One connection to the consumer group: poll, process, deliver, save."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from streamiforest.kafka.checkpoint_manager import CheckpointManager
from streamiforest.kafka.clients.protocols import MAX_BATCH_BYTES, Commit, Partition, Record
from streamiforest.kafka.committer import Committer
from streamiforest.kafka.config import WorkerConfig
from streamiforest.kafka.control_log import Progress
from streamiforest.kafka.control_scheduler import ControlScheduler
from streamiforest.kafka.input_validation import InputValidator
from streamiforest.kafka.labels import LabelReader
from streamiforest.kafka.metrics import WorkerMetrics
from streamiforest.kafka.notifier import Notifier
from streamiforest.kafka.partition_state import PartitionState, ResultBatch
from streamiforest.kafka.partitioning import TrafficEstimator
from streamiforest.kafka.state_store import StateStore
from streamiforest.kafka.topics import describe_input, prepare_topics

logger = logging.getLogger("streamiforest.kafka")

_MIN_POLL_RECORDS = 250
_POLL_TIMEOUT_SECONDS = 0.2
_MAX_ITERATION_SECONDS = 2.5
_MIN_ITERATION_SECONDS = 0.01  # Limits the commit rate when records arrive one by one.
_LAG_CHECK_SECONDS = 3.0
_CONTROL_CHECK_SECONDS = 0.5  # Replaces the above when there are labels or intervals.
_SHARE_UPDATE_SECONDS = 30.0
_SHUTDOWN_SAVE_SECONDS = 5.0


class ConsumerLoop:
    """Processes the assigned partitions until it is stopped or a request fails.

    After an error its processors may be ahead of the commit, so the loop must be discarded.

    Parameters
    ----------
    should_stop : callable
    cleanup : ExitStack
        Receives every connection, also those opened before a failure in the constructor.
    """

    def __init__(
        self,
        config: WorkerConfig,
        metrics: WorkerMetrics,
        notifier: Notifier,
        should_stop: Callable[[], bool],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._notifier = notifier
        self._should_stop = should_stop
        self._cleanup = cleanup
        self._states: dict[Partition, PartitionState] = {}
        self._schedulers: dict[Partition, ControlScheduler] = {}
        self._traffic = TrafficEstimator()
        self._budget_shares: dict[Partition, float] = {}
        self._lag_check_time = self._share_update_time = time.monotonic()
        self._poll_size = min(_MIN_POLL_RECORDS, config.max_poll_records)
        self._record_count = 0
        self._are_roles_logged = False

        names, client = config.topics, config.client
        with closing(client.open_admin()) as admin:
            self._topics = prepare_topics(admin, names, rekey_to_one=not config.rekey_fields)
        self._reader = cleanup.enter_context(closing(client.open_reader(names.group)))
        self._validator = InputValidator(config, self._topics, self._reader, metrics)
        self._label_reader = None
        if names.labels:
            reader = client.open_reader(names.group, read_committed=True)
            cleanup.callback(reader.close)
            topic = self._topics[names.labels]
            self._label_reader = LabelReader(topic, reader, config.label_decoder, metrics)
        state_topic = self._topics[names.state]
        producer = client.open_producer(min(MAX_BATCH_BYTES, state_topic.max_bytes))
        cleanup.callback(producer.close)
        self._store = StateStore(state_topic, names.group, self._reader, producer)
        self._checkpoints = CheckpointManager(config, self._topics, self._store, metrics)

    def run(self, until_caught_up: bool) -> None:
        self._validator.check_keys(self._record_count)
        self._join_group()
        has_control = self._config.interval or self._label_reader
        check_seconds = _CONTROL_CHECK_SECONDS if has_control else _LAG_CHECK_SECONDS
        while not self._should_stop():
            polled = self._consumer.poll_records(self._poll_size, _POLL_TIMEOUT_SECONDS)
            start_time = time.monotonic()
            if self._consumer.assignment is None:
                if start_time > self._lag_check_time + 2 * _LAG_CHECK_SECONDS:
                    self._check_connection()  # An outage can look like an endless rebalance.
                continue  # Poll again at once: kafka-python drops a join that ends between polls.
            if self._consumer.is_reassigned:
                self._assign_partitions(self._consumer.assignment)
                if self._consumer.is_reassigned:
                    continue
            elif polled:
                self._process_records(polled)
                self._adjust_poll_size(sum(map(len, polled.values())), start_time)
            self._save_outboxes()
            self._metrics.record_heartbeat()
            self._validator.check_keys(self._record_count)
            may_be_done = until_caught_up and not polled
            is_check_due = may_be_done or start_time > self._lag_check_time + check_seconds
            if is_check_due and self._check_lag() and until_caught_up:
                for state in self._states.values():
                    self._validator.check_fields(state, is_end_of_input=True)
                break
            if due_state := self._checkpoints.find_due_state(list(self._states.values())):
                self._checkpoints.save_snapshot(due_state, self._should_stop)

    def save_all_states(self) -> None:
        """Save what there is time for, after `run`; the next owner replays the rest."""
        self._save_outboxes()
        deadline = time.monotonic() + _SHUTDOWN_SAVE_SECONDS
        for state in self._checkpoints.list_unsaved(self._states.values()):
            if time.monotonic() < deadline:
                self._checkpoints.save_snapshot(state, lambda: time.monotonic() > deadline)

    def _save_outboxes(self) -> None:
        """Record which notifications have been delivered, so that no successor repeats them."""
        if self._consumer.assignment is not None and not self._consumer.is_reassigned:
            self._notifier.save_outboxes(self._states, self._store)

    def _join_group(self) -> None:
        names = self._config.topics
        subscription = [*names.inputs, *names.rekeyed.values()]
        self._consumer = self._config.client.open_consumer(names.group, subscription)
        self._cleanup.callback(self._consumer.close)
        self._committer = Committer(self._config, self._topics, self._consumer)
        self._cleanup.callback(self._committer.close)
        self._cleanup.callback(self._retain_partitions, ())

    def _process_records(
        self, polled: Mapping[Partition, Sequence[Record]], is_caught_up: bool = False
    ) -> None:
        batches: list[ResultBatch] = []
        states = []
        for partition, records in polled.items():
            state = self._states[partition]
            self._record_count += len(records)
            if state.is_recovering:
                records = self._replay_records(state, records, is_caught_up)
            if state.is_recovering:
                continue
            repeated_batches, records = state.repeat_records(records)
            batches += repeated_batches
            if records or is_caught_up:
                share = self._budget_shares.get(partition, 1.0)
                entries = self._schedulers[partition].schedule_entries(records, share, is_caught_up)
                batches += state.process_records(records, entries)
            self._validator.check_fields(state)
            states.append(state)
        self._deliver_results(states, batches)

    def _replay_records(
        self, state: PartitionState, records: Sequence[Record], is_caught_up: bool
    ) -> Sequence[Record]:
        """Return the records after the commit. Once they begin, the recovery is finished."""
        remaining = state.replay_records(records)
        self._metrics.replayed.labels(*state.partition).inc(len(records) - len(remaining))
        is_complete = remaining or is_caught_up or state.position >= state.committed_offset
        if is_complete:
            state.finish_replay()
        self._notifier.register_replayed_updates(state)
        if is_complete:
            self._checkpoints.finish_recovery(state)
        return remaining

    def _deliver_results(self, states: list[PartitionState], batches: list[ResultBatch]) -> None:
        """Log new control entries, send the results, commit, and only then count and notify."""
        commits, write_ahead_commits = {}, {}
        for state in states:
            self._notifier.hold_updates(state, self._store)
            previous = state.get_commit()
            # Labels arrive at any time, so even their absence must be logged.
            if state.unlogged_entries or self._label_reader:
                self._checkpoints.log_entries(state)
            if state.get_commit() != previous:
                write_ahead_commits[state.partition] = state.get_commit()
            state.mark_delivered()
            if state.get_commit() != previous:
                commits[state.partition] = state.get_commit()
        # Without a transaction, results survive a crash, so their entries are committed first.
        if write_ahead_commits and batches and not self._config.transactional_id:
            self._committer.commit_offsets(write_ahead_commits)
        if commits:
            outputs = self._committer.deliver_batches(batches, commits)
            self._metrics.record_dead_letters(outputs.dead_letters)
        for batch in batches:
            self._metrics.record_batch(batch.partition, batch.counts)
        for state in states:
            self._notifier.submit_updates(state.partition)
            while state.label_counts:
                result, count = state.label_counts.popitem()
                self._metrics.labels.labels(*state.partition, result).inc(count)

    def _adjust_poll_size(self, record_count: int, start_time: float) -> None:
        """Keep iterations shorter than the transaction timeout and the shutdown timeout."""
        seconds = time.monotonic() - start_time
        if seconds > _MAX_ITERATION_SECONDS:
            self._poll_size = max(record_count // 2, _MIN_POLL_RECORDS)
        elif record_count >= self._poll_size and 2 * seconds < _MAX_ITERATION_SECONDS:
            self._poll_size = 2 * record_count
        elif seconds < _MIN_ITERATION_SECONDS:
            time.sleep(_MIN_ITERATION_SECONDS - seconds)
        self._poll_size = min(self._poll_size, self._config.max_poll_records)

    def _assign_partitions(self, assignment: list[Partition]) -> None:
        """Restore and start the assigned partitions. `is_reassigned` stays set until then."""
        if self._config.starts_at_latest and not self._initialize_group(assignment):
            return
        logger.info("assigned %s", ", ".join(map(str, sorted(assignment))) or "no partitions")
        commits = self._consumer.get_commits(assignment) if assignment else {}
        self._notifier.retain_partitions(assignment)
        # A state is still valid if no other worker has committed to its partition.
        self._retain_partitions(
            [p for p, s in self._states.items() if commits.get(p) == s.get_commit()]
        )
        if self._budget_shares:  # Partitions may have been added since the topics were described.
            with closing(self._config.client.open_admin()) as admin:
                for name in self._config.topics.scored_inputs:
                    self._topics[name] = describe_input(admin, name)
        self._update_budget_shares(assignment)
        new_partitions = [partition for partition in assignment if partition not in self._states]
        for partition, retained in self._reader.get_offset_ranges(new_partitions).items():
            if self._should_stop():
                return
            commit = self._validate_commit(partition, commits.get(partition), retained)
            self._restore_partition(partition, commit, retained)
            self._metrics.record_heartbeat()
        self._consumer.start_partitions({p: state.position for p, state in self._states.items()})
        self._lag_check_time = -math.inf

    def _initialize_group(self, assignment: list[Partition]) -> bool:
        """Commit the end offsets for a new group. Returns False while another member must do it.

        One member commits for all partitions at once. So a partition without a commit has been
        added later, and is read from its start.
        """
        partitions = [
            p for name in self._config.topics.inputs for p in self._topics[name].partitions
        ]
        if self._consumer.get_commits(partitions):
            return True
        if min(partitions) not in assignment:
            return False
        retained = self._reader.get_offset_ranges(partitions)
        self._committer.commit_offsets({p: Commit(offsets.stop) for p, offsets in retained.items()})
        return True

    def _validate_commit(
        self, partition: Partition, commit: Commit | None, retained: range
    ) -> Commit:
        if commit is None:
            return Commit(retained.start)
        if commit.offset > retained.stop:
            logger.warning(
                "%s: offset %d is past the end; reading from the start", partition, commit.offset
            )
            commit = Commit(retained.start)
            self._committer.commit_offsets({partition: commit})
        elif commit.offset < retained.start:
            lost = (partition, commit.offset, retained.start - 1)
            logger.warning("%s: retention removed offsets %d to %d before they were read", *lost)
        return commit

    def _restore_partition(self, partition: Partition, commit: Commit, retained: range) -> None:
        config, label_reader = self._config, self._label_reader
        if partition.topic in config.topics.rekeyed:
            start, label_reader = max(commit.offset, retained.start), None
            state = PartitionState(config, partition, None, Progress(""), range(start, start))
        else:
            share = self._budget_shares[partition]
            state = self._checkpoints.restore_partition(partition, commit, retained, share)
            self._notifier.restore_partition(state, self._store)
        self._states[partition] = state
        self._schedulers[partition] = ControlScheduler(config, state, label_reader)

    def _retain_partitions(self, partitions: Sequence[Partition]) -> None:
        """Discard the state of all other partitions."""
        self._metrics.clear_gauges()
        for partition in self._states.keys() - set(partitions):
            self._notifier.release_incidents(self._states.pop(partition))
            del self._schedulers[partition]

    def _update_budget_shares(self, assignment: Sequence[Partition]) -> None:
        self._share_update_time = time.monotonic()
        names = self._config.topics.scored_inputs
        partitions = {partition for name in names for partition in self._topics[name].partitions}
        partitions |= {partition for partition in assignment if partition.topic in names}
        retained = self._reader.get_offset_ranges(sorted(partitions))
        self._budget_shares = self._traffic.estimate_shares(retained)

    def _check_lag(self) -> bool:
        """Update the gauges, and give control entries to idle partitions. True if all are idle.

        The requests also reveal a broker outage, which polls do not report.
        """
        self._lag_check_time = time.monotonic()
        if not self._states:
            self._check_connection()
        elif self._lag_check_time > self._share_update_time + _SHARE_UPDATE_SECONDS:
            self._update_budget_shares(list(self._states))
        # Labels come first: an event precedes its label, so it is then within the input's range.
        if self._label_reader:
            self._label_reader.refresh_offsets()
        caught_up: dict[Partition, Sequence[Record]] = {}
        for partition, retained in self._reader.get_offset_ranges(list(self._states)).items():
            state = self._states[partition]
            position = max(self._consumer.get_position(partition) or 0, state.position)
            self._metrics.lag.labels(*partition).set(max(0, retained.stop - position))
            if position >= retained.stop:
                caught_up[partition] = ()
        self._process_records(caught_up, is_caught_up=True)
        for partition, state in self._states.items():
            if state.processor:
                detector = state.processor.detector
                self._metrics.update_gauges(detector, partition)
                self._metrics.budget_share.labels(*partition).set(detector.budget_share)
                if not self._are_roles_logged and detector.field_roles:
                    self._are_roles_logged = True
                    aggregator = state.processor.aggregator
                    roles = aggregator.field_aggregations if aggregator else detector.field_roles
                    logger.info("%s: fields are read as %a", partition, roles)
        return len(caught_up) == len(self._states) and not any(
            scheduler.has_label_backlog for scheduler in self._schedulers.values()
        )

    def _check_connection(self) -> None:
        self._lag_check_time = time.monotonic()
        self._reader.get_offset_ranges([Partition(self._config.topics.inputs[0], 0)])

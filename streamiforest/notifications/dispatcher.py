"""Deduplicates pages by incident key, and distributes them to every channel."""

import re
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Self

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from streamiforest.notifications.channels import create_channel
from streamiforest.notifications.delivery_queue import DeliveryPolicy, DeliveryQueue
from streamiforest.notifications.journal import DeliveryJournal, JournalEntry
from streamiforest.notifications.notification import IncidentUpdate, Notification, neutralize_text

_MAX_REASON_COUNT = 3
_JOURNAL_ENTRIES_PER_CHANNEL = 100_000
# Unless they are split, one receiver is sent the other's secrets as a part of its path.
_URL_SEPARATOR_PATTERN = re.compile(r"[\s,]+(?=[A-Za-z][\w+.-]*://)")


class NotificationDispatcher:
    """Sends pages and their ends from background threads, one for each URL.

    No method but `close` waits for a receiver. Call the methods from one thread, after the
    verdicts have been committed. The dispatcher is also a Prometheus collector.

    Parameters
    ----------
    urls
        Apprise URLs, and `alertmanager://` or `alertmanagers://` URLs; an item may hold several,
        separated by whitespace or commas. With none, every method does nothing. An invalid URL
        raises `SettingsError`.
    policy
        Queue limits, burst size and backoff.
    is_durable
        Whether an `Outbox` keeps what is still queued at `close`.
    """

    def __init__(
        self, urls: Sequence[str], policy: DeliveryPolicy | None = None, *, is_durable: bool = False
    ) -> None:
        self._policy = policy or DeliveryPolicy()
        urls = [url for text in urls for url in _URL_SEPARATOR_PATTERN.split(text.strip(" ,"))]
        channels = [create_channel(url, position) for position, url in enumerate(urls, 1)]
        self.queues = [DeliveryQueue(channel, self._policy) for channel in channels]
        self._is_durable = is_durable
        self._latest_notifications: OrderedDict[str, Notification] = OrderedDict()
        self._journal: DeliveryJournal | None = None
        self._is_closed = False

    def open_journal(self, path: Path) -> None:
        """Continue the deliveries that `path` records, and record later ones. Call it first.

        What an earlier process submitted is then ignored if it is submitted again. Channels are
        matched by name, so a corrected URL gets what the wrong one did not accept.
        """
        if not self.queues:
            return
        self._journal = DeliveryJournal(path, _JOURNAL_ENTRIES_PER_CHANNEL * len(self.queues))
        for queue in self.queues:
            queue.journal = self._journal
        self.restore_entries(self._journal.pop_previous_entries())

    def restore_entries(self, entries: Iterable[tuple[str, JournalEntry]]) -> None:
        """Continue the deliveries of an earlier process, given as (channel name, entry)."""
        queues = {queue.channel.name: queue for queue in self.queues}
        latest, restored = self._latest_notifications, set()
        restored_keys: dict[str, None] = {}
        for channel_name, entry in entries:
            key = entry.notification.incident_key
            restored_keys[key] = None
            if channel_name in queues:
                queues[channel_name].restore_entry(entry)
                restored.add((channel_name, key))
            if not (key in latest and latest[key].outcome):
                latest[key] = entry.notification
        for key, channel_name in product(restored_keys, queues):
            # The channel has accepted the page already, or is newer than it.
            if (channel_name, key) not in restored and not latest[key].outcome:
                queues[channel_name].add_delivered_page(latest[key])
        while len(latest) > self._policy.max_open_incidents:
            self._evict_oldest_incident()

    @property
    def dequeued_count(self) -> int:
        """How many notifications have left a queue, sent or dropped."""
        return sum(queue.counts["sent"] + queue.counts["dropped"] for queue in self.queues)

    def list_pending_entries(self, key_prefix: str) -> list[tuple[str, JournalEntry]]:
        """Return what `restore_entries` needs to deliver the queued keys with `key_prefix`."""
        return [
            (queue.channel.name, entry)
            for queue in self.queues
            for entry in queue.list_pending_entries(key_prefix)
        ]

    def discard_pending(self, key_prefix: str) -> None:
        """Forget the incidents whose key has `key_prefix`, and do not deliver what is queued."""
        self.release_incidents([k for k in self._latest_notifications if k.startswith(key_prefix)])
        for queue in self.queues:
            queue.discard_pending(key_prefix)

    def has_incident(self, incident_key: str) -> bool:
        """Return whether a page of the incident has been submitted."""
        return incident_key in self._latest_notifications

    def list_open_keys(self) -> list[str]:
        """Return the keys of the paged incidents whose end has not been submitted."""
        return [key for key, latest in self._latest_notifications.items() if not latest.outcome]

    def submit_page(
        self,
        incident_key: str,
        severity: float,
        reasons: Sequence[str],
        labels: Mapping[str, Any] | None = None,
        *,
        is_replay: bool = False,
    ) -> None:
        """Queue a page, unless the incident has ended or was paged at this severity or above.

        Parameters
        ----------
        incident_key
            Identifies the incident across processes and replays.
        severity
            `Verdict.severity`. A value of 0 sends nothing.
        reasons
            The text of each reason, largest share first.
        labels
            The values of the `by` fields, or the entity, by field name.
        is_replay
            True if an earlier process committed this page: for replayed events, and for the open
            incidents of restored state. It is not sent again, but Alertmanager's alert is kept
            from expiring, and the incident's end is sent.
        """
        previous = self._latest_notifications.get(incident_key)
        if not self.queues or severity <= 0:
            return
        if previous and (previous.outcome or severity <= previous.severity):
            return
        safe_labels = {
            neutralize_text(name): neutralize_text(str(value))
            for name, value in (labels or {}).items()
            if value is not None
        }
        page = self._latest_notifications[incident_key] = Notification(
            incident_key,
            previous.labels if previous else safe_labels,
            severity,
            tuple(map(neutralize_text, reasons[:_MAX_REASON_COUNT])),
            previous.start_time if previous else time.time(),
        )
        if len(self._latest_notifications) > self._policy.max_open_incidents:
            self._evict_oldest_incident()
        for queue in self.queues:
            (queue.add_delivered_page if is_replay else queue.add_notification)(page)

    def submit_end(self, incident_key: str, outcome: str, *, is_replay: bool = False) -> None:
        """Queue the end of an incident, if it was paged and has not ended already."""
        page = self._latest_notifications.get(incident_key)
        if page is None or page.outcome:
            return
        end = msgspec.structs.replace(page, outcome=outcome)
        self._latest_notifications[incident_key] = end
        for queue in self.queues:
            # Resolving again is harmless where alerts are refreshed, and undoes a replayed page.
            if is_replay and not queue.channel.refresh_seconds:
                queue.stop_refreshing([incident_key])
            else:
                queue.add_notification(end)

    def submit_update(self, update: IncidentUpdate, *, is_replay: bool = False) -> None:
        """Call `submit_end` if `update` has an outcome, and otherwise `submit_page`."""
        key = update.incident_key
        if update.outcome:
            self.submit_end(key, update.outcome, is_replay=is_replay)
        else:
            self.submit_page(
                key, update.severity, update.reasons, update.labels, is_replay=is_replay
            )

    def release_incidents(self, incident_keys: Sequence[str]) -> None:
        """Stop tracking incidents that another process has taken over."""
        for key in incident_keys:
            self._latest_notifications.pop(key, None)
        for queue in self.queues:
            queue.stop_refreshing(incident_keys)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of each channel. Prometheus prescribes the name."""
        results = CounterMetricFamily(
            "streamiforest_notifications",
            "Notifications sent or dropped, and failed requests",
            labels=["channel", "result"],
        )
        pending = GaugeMetricFamily(
            "streamiforest_notifications_pending", "Notifications queued", labels=["channel"]
        )
        for queue in self.queues:
            pending.add_metric([queue.channel.name], queue.pending_count)
            for result, count in queue.counts.items():
                results.add_metric([queue.channel.name, result], count)
        yield from (results, pending)

    def close(self, timeout_seconds: float = 10.0) -> None:
        """Deliver what is queued for at most `timeout_seconds`, and log what remains."""
        if self._is_closed:
            return
        self._is_closed, close_time = True, time.monotonic() + timeout_seconds
        for queue in self.queues:
            queue.request_close(close_time)
        for queue in self.queues:
            queue.wait_until_closed(is_durable=self._is_durable or bool(self._journal))
        if self._journal:
            self._journal.close()

    def _evict_oldest_incident(self) -> None:
        oldest_key, oldest = self._latest_notifications.popitem(last=False)
        if not oldest.outcome:
            self.release_incidents([oldest_key])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

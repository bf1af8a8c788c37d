"""The bounded queue and the delivery thread of one channel."""

import heapq
import logging
import math
import random
import threading
import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter

import msgspec

from streamiforest.notifications.channels import Channel, DeliveryError
from streamiforest.notifications.journal import DeliveryJournal, JournalEntry
from streamiforest.notifications.notification import Notification

logger = logging.getLogger("streamiforest.notifications")


class DeliveryPolicy(msgspec.Struct, frozen=True):
    max_pending_pages: int = 1000
    max_open_incidents: int = 50_000
    burst_size: int = 20
    """The capacity of the token bucket, in requests."""
    initial_backoff_seconds: float = 0.5
    max_backoff_seconds: float = 60.0


class DeliveryQueue:
    """Delivers notifications to one channel, with a token bucket and exponential backoff.

    Pages are sent in order of severity, and a full queue drops the least severe. An end is sent
    only after its page, and is exempt from the rate limit. A page that failed goes behind the
    others, so one that the receiver always rejects does not block them.
    """

    def __init__(self, channel: Channel, policy: DeliveryPolicy) -> None:
        self.channel = channel
        self.counts = Counter(sent=0, failed=0, dropped=0)
        self._policy = policy
        self.journal: DeliveryJournal | None = None
        self._condition = threading.Condition()
        # Each of these maps an incident key to its latest notification of that kind.
        self._pending_pages: dict[str, Notification] = {}
        self._pending_ends: dict[str, Notification] = {}
        self._pending_refreshes: dict[str, Notification] = {}
        self._delivered_pages: dict[str, Notification] = {}
        self._failure_counts: Counter[str] = Counter()
        self._token_count = float(policy.burst_size)
        self._refill_time = self._retry_time = self._refresh_time = time.monotonic()
        self._backoff_seconds = 0.0
        self._is_refresh_request = False
        self._close_time = math.inf
        self._thread = threading.Thread(target=self._deliver_until_closed, daemon=True)
        self._thread.start()

    @property
    def pending_count(self) -> int:
        return len(self._pending_pages) + len(self._pending_ends)

    def add_notification(self, notification: Notification) -> None:
        key = notification.incident_key
        with self._condition:
            if not notification.outcome:
                self._pending_pages[key] = notification
                if len(self._pending_pages) > self._policy.max_pending_pages:
                    self._drop_page(min(self._pending_pages.values(), key=attrgetter("severity")))
            elif key in self._pending_pages or key in self._delivered_pages:
                self._pending_ends[key] = notification
            self._write_journal_entry(notification)
            self._condition.notify()

    def restore_entry(self, entry: JournalEntry) -> None:
        """Continue the delivery that an earlier process recorded in the journal."""
        latest, key = entry.notification, entry.notification.incident_key
        page = msgspec.structs.replace(latest, outcome=None)
        with self._condition:
            if entry.is_page_pending:
                self._pending_pages[key] = page
            elif entry.is_end_pending or not latest.outcome:
                self.add_delivered_page(page)
            if entry.is_end_pending:
                self._pending_ends[key] = latest
            self._condition.notify()

    def list_pending_entries(self, key_prefix: str) -> list[JournalEntry]:
        with self._condition:
            pending = self._pending_pages | self._pending_ends
            return [self._create_entry(n) for k, n in pending.items() if k.startswith(key_prefix)]

    def discard_pending(self, key_prefix: str) -> None:
        with self._condition:
            for entry in self.list_pending_entries(key_prefix):
                key = entry.notification.incident_key
                for mapping in (self._pending_pages, self._pending_ends, self._failure_counts):
                    mapping.pop(key, None)

    def add_delivered_page(self, page: Notification) -> None:
        """Register a page that an earlier process sent, and refresh it if it can expire."""
        with self._condition:
            self._record_delivered_page(page)
            if self.channel.refresh_seconds:
                self._pending_refreshes[page.incident_key] = page
                self._condition.notify()

    def stop_refreshing(self, incident_keys: Iterable[str]) -> None:
        with self._condition:
            for key in incident_keys:
                self._forget_delivered_page(key)

    def request_close(self, close_time: float) -> None:
        """Keep delivering until the queue is empty or `time.monotonic()` reaches `close_time`."""
        with self._condition:
            self._close_time = close_time
            self._condition.notify()

    def wait_until_closed(self, is_durable: bool) -> None:
        self._thread.join(max(self._close_time - time.monotonic(), 0))
        if self.pending_count:
            result = "are kept for the next start" if is_durable else "were not delivered"
            logger.warning(
                "%d notifications to %s %s", self.pending_count, self.channel.name, result
            )

    def _get_priority(self, notification: Notification) -> tuple[int, float]:
        """Return a sort key: the notification with the smallest is sent first."""
        return self._failure_counts[notification.incident_key], -notification.severity

    def _create_entry(self, notification: Notification) -> JournalEntry:
        key = notification.incident_key
        page, end = self._pending_pages.get(key), self._pending_ends.get(key)
        return JournalEntry(end or page or notification, bool(page), bool(end))

    def _write_journal_entry(self, notification: Notification) -> None:
        if self.journal:
            self.journal.write_entry(self.channel.name, self._create_entry(notification))

    def _drop_page(self, page: Notification) -> None:
        key = page.incident_key
        del self._pending_pages[key], self._failure_counts[key]
        if key not in self._delivered_pages:
            self._pending_ends.pop(key, None)
        self._write_journal_entry(page)
        self.counts["dropped"] += 1
        if self.counts["dropped"].bit_count() == 1:  # Logs at powers of two.
            logger.warning(
                "the queue of %s is full; %d pages have been dropped",
                self.channel.name,
                self.counts["dropped"],
            )

    def _record_delivered_page(self, page: Notification) -> None:
        self._delivered_pages[page.incident_key] = page
        self._pending_refreshes.pop(page.incident_key, None)
        if len(self._delivered_pages) > self._policy.max_open_incidents:
            oldest_key = next(iter(self._delivered_pages))
            self._forget_delivered_page(oldest_key)
            self._pending_ends.pop(oldest_key, None)

    def _forget_delivered_page(self, key: str) -> None:
        self._delivered_pages.pop(key, None)
        self._pending_refreshes.pop(key, None)

    def _deliver_until_closed(self) -> None:
        while batch := self._wait_for_batch():
            try:
                self.channel.send_notifications(batch)
            except Exception as error:
                # Only DeliveryError is known to have no secret in its message.
                is_safe = isinstance(error, DeliveryError)
                self._record_failure(batch, str(error) if is_safe else type(error).__name__)
            else:
                self._record_success(batch)

    def _wait_for_batch(self) -> list[Notification]:
        """Block until a request is due. Return an empty list when the queue is closed."""
        rate, refresh_seconds = self.channel.requests_per_second, self.channel.refresh_seconds
        with self._condition:
            while (now := time.monotonic()) < self._close_time:
                self._token_count += (now - self._refill_time) * rate
                self._token_count = min(self._token_count, self._policy.burst_size)
                self._refill_time = now
                if refresh_seconds and now >= self._refresh_time + refresh_seconds:
                    self._pending_refreshes, self._refresh_time = self._delivered_pages.copy(), now
                if now >= self._retry_time and (batch := self._select_batch()):
                    return batch
                wake_time = math.inf
                if now < self._retry_time and (self.pending_count or self._pending_refreshes):
                    wake_time = self._retry_time
                elif self._pending_pages:
                    wake_time = now + (1 - self._token_count) / rate
                if wake_time > self._close_time:
                    break
                if refresh_seconds:
                    wake_time = min(wake_time, self._refresh_time + refresh_seconds)
                self._condition.wait(min(wake_time - now, threading.TIMEOUT_MAX))
        return []

    def _select_batch(self) -> list[Notification]:
        batch_size = self.channel.batch_size
        candidates = [
            end for key, end in self._pending_ends.items() if key not in self._pending_pages
        ]
        if self._token_count >= 1:
            candidates += self._pending_pages.values()
        batch = heapq.nsmallest(batch_size, candidates, key=self._get_priority)
        self._token_count -= any(not notification.outcome for notification in batch)
        self._is_refresh_request = not batch
        return batch or list(islice(self._pending_refreshes.values(), batch_size))

    def _record_success(self, batch: list[Notification]) -> None:
        with self._condition:
            if self._backoff_seconds:
                logger.info("%s accepts notifications again", self.channel.name)
            self._backoff_seconds = 0.0
            for notification in batch:
                key = notification.incident_key
                del self._failure_counts[key]
                if self._is_refresh_request:
                    self._pending_refreshes.pop(key, None)
                    continue
                self.counts["sent"] += 1
                if notification.outcome:
                    self._pending_ends.pop(key, None)
                    self._forget_delivered_page(key)
                else:
                    self._record_delivered_page(notification)
                    # An escalation that arrived during the request stays pending.
                    if self._pending_pages.get(key) is notification:
                        del self._pending_pages[key]
                self._write_journal_entry(notification)

    def _record_failure(self, batch: list[Notification], cause: str) -> None:
        with self._condition:
            if not self._backoff_seconds:
                logger.warning("cannot notify %s: %s; retrying", self.channel.name, cause)
            self._backoff_seconds = min(
                2 * self._backoff_seconds or self._policy.initial_backoff_seconds,
                self._policy.max_backoff_seconds,
            )
            self._retry_time = time.monotonic() + self._backoff_seconds * random.uniform(0.5, 1)
            self.counts["failed"] += 1
            self._token_count += any(not notification.outcome for notification in batch)
            self._failure_counts.update(
                key
                for notification in batch
                if (key := notification.incident_key) in self._pending_pages
                or key in self._pending_ends
            )

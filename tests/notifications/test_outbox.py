"""What an outbox sends after a crash at each point of its protocol."""

import pytest

from streamiforest.notifications import NotificationDispatcher
from streamiforest.notifications.notification import IncidentUpdate
from streamiforest.notifications.outbox import Outbox
from tests.notifications.receivers import WebhookReceiver

PAGE = IncidentUpdate("in:0:7", 4.2, ("cpu is 99; usually 21",), {"host": "web-3"})
END = IncidentUpdate("in:0:7", 4.2, PAGE.reasons, PAGE.labels, "recovered")


def restart_and_list_types(data, committed_position):
    with WebhookReceiver() as receiver:
        with NotificationDispatcher([f"json://{receiver.address}"]) as dispatcher:
            Outbox(dispatcher).restore_state(data, committed_position)
        assert all("host=web-3 (incident in:0:7)" in each["title"] for each in receiver.payloads)
        return [payload["type"] for payload in receiver.payloads]


@pytest.fixture
def dispatcher():
    """Its receiver accepts nothing."""
    with WebhookReceiver() as receiver:
        receiver.status = 500
        dispatcher = NotificationDispatcher([f"json://{receiver.address}"])
        yield dispatcher
        dispatcher.close(0)


@pytest.mark.parametrize(
    ("committed_position", "expected"), [(9, []), (10, ["failure", "success"])]
)
def test_held_updates_are_sent_only_if_committed(dispatcher, committed_position, expected):
    outbox, saved = Outbox(dispatcher), []
    outbox.add_updates([PAGE, END], 10)
    outbox.save_changes(saved.append)
    assert restart_and_list_types(saved[-1], committed_position) == expected


def test_held_end_of_a_delivered_page_is_sent_alone(dispatcher):
    outbox, saved = Outbox(dispatcher), []
    dispatcher.submit_update(PAGE, is_replay=True)
    outbox.add_updates([END], 10)
    outbox.save_changes(saved.append)
    assert restart_and_list_types(saved[-1], 10) == ["success"]


def test_queued_page_moves_to_the_next_owner_of_its_stream(dispatcher):
    outbox, saved = Outbox(dispatcher, "in:0:"), []
    dispatcher.submit_page("in:1:7", 5.0, ["of another partition"])
    outbox.add_updates([PAGE], 10)
    outbox.submit_updates()
    for _ in range(2):
        outbox.save_changes(saved.append)
    outbox.discard_pending()
    assert dispatcher.list_open_keys() == ["in:1:7"]
    assert dispatcher.queues[0].pending_count == 1
    (data,) = saved
    assert restart_and_list_types(data, 10) == ["failure"]


def test_damaged_data_is_reported_and_does_not_prevent_the_start(caplog):
    assert restart_and_list_types(b'{"updates": [', 0) == []
    assert "cannot read the queued notifications" in caplog.text

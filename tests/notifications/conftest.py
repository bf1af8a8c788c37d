import pytest

from tests.notifications.receivers import WebhookReceiver


@pytest.fixture
def receiver():
    with WebhookReceiver() as server:
        yield server

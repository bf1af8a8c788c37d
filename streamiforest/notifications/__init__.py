"""Delivery of pages, and of the ends of their incidents, to Apprise services and Alertmanager."""

from streamiforest.notifications.urls import read_notification_urls
lazy from streamiforest.notifications.dispatcher import NotificationDispatcher

__all__ = ["NotificationDispatcher", "read_notification_urls"]

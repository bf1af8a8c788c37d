"""Decodes the values of records to events."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streamiforest.errors import EventError, MissingExtraError
from streamiforest.events.limits import MAX_EVENT_BYTES
from streamiforest.kafka.clients.protocols import Headers, Record
from streamiforest.kafka.errors import KafkaError, RetriableKafkaError
from streamiforest.sources.json_lines import decode_event, decode_standard_events

type ValueDecoder = Callable[[bytes], Any]

_REGISTRY_MAGIC_BYTES = (b"\x00", b"\x01")
SCHEMA_ID_HEADER = "__value_schema_id"


class RecordDecoder:
    """Decodes values with a user's function, through a Schema Registry, or as JSON.

    Parameters
    ----------
    registry_config : mapping
        Properties of the Schema Registry client. Empty if there is no registry.
    decode_value : callable, optional
        Takes precedence over both JSON and the registry.
    """

    def __init__(
        self, registry_config: Mapping[str, str], decode_value: ValueDecoder | None = None
    ) -> None:
        self._decode_value = decode_value or decode_event
        self._decode_framed: Callable[[bytes, Headers], Any] | None = None
        if registry_config and not decode_value:
            try:
                from streamiforest.kafka.schema_registry import RegistryDecoder
            except ModuleNotFoundError as error:
                raise MissingExtraError("Schema Registry", "registry") from error
            self._decode_framed = RegistryDecoder(registry_config, decode_event).decode_value

    def decode_records(
        self, records: Sequence[Record]
    ) -> tuple[list[Any], dict[int, EventError | None]]:
        """Decode each record's value.

        Returns
        -------
        events : list
            One for each record; None where the record has no event.
        failures : dict
            For each index without an event: the error, or None for a tombstone.
        """
        decode_value, decode_framed = self._decode_value, self._decode_framed
        is_json = decode_value is decode_event and not decode_framed
        if is_json and (all_events := _decode_all_as_json(records)):
            return all_events, {}
        events: list[Any] = []
        failures: dict[int, EventError | None] = {}
        for record in records:
            event = None
            try:
                if (value := record.value) is None:
                    failures[len(events)] = None
                else:
                    event = (
                        decode_framed(value, record.headers)
                        if decode_framed
                        else decode_value(value)
                    )
                    if type(event) is not dict and not isinstance(event, Mapping):
                        raise EventError(f"an event must be an object, not {type(event).__name__}")
            except KafkaError:
                raise
            except (ConnectionError, TimeoutError) as error:
                # The record is not at fault, and a replay must reach the same result.
                raise RetriableKafkaError(str(error)) from None
            except Exception as error:
                event, failures[len(events)] = None, self._describe_failure(error, record)
            events.append(event)
        return events, failures

    def _describe_failure(self, error: Exception, record: Record) -> EventError:
        is_framed = (record.value or b"").startswith(_REGISTRY_MAGIC_BYTES)
        is_framed |= SCHEMA_ID_HEADER in dict(record.headers)
        if is_framed and self._decode_value is decode_event and not self._decode_framed:
            return EventError("the value has Schema Registry framing; set `schema_registry`")
        if isinstance(error, EventError):
            return error
        return EventError(f"cannot decode the value: {type(error).__name__}: {error}")


def _decode_all_as_json(records: Sequence[Record]) -> list[Any] | None:
    """Decode without a Python call for each record. None if any record needs `decode_event`."""
    values = [record.value or b"" for record in records]
    if max(map(len, values), default=0) > MAX_EVENT_BYTES:
        return None
    return decode_standard_events(values)

"""Avro, Protobuf and JSON values whose schema id or GUID is in a prefix or in a header."""

import functools
import io
import json
import re
import struct
import time
from collections.abc import Callable, Mapping
from typing import Any

import fastavro
from confluent_kafka.schema_registry import (
    Schema,
    SchemaRegistryClient,
    SchemaRegistryError,
    dual_schema_id_deserializer,
)
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import MessageField, SerializationContext, SerializationError
from google.protobuf import empty_pb2, json_format, message_factory  # type: ignore[import-untyped]

from streamiforest.errors import EventError, SettingsError
from streamiforest.kafka.clients.protocols import Headers
from streamiforest.kafka.decoding import SCHEMA_ID_HEADER, ValueDecoder
from streamiforest.kafka.errors import KafkaError

FAILURE_CACHE_SECONDS = 60.0

_MAX_CACHED_SCHEMAS = 10_000
_MAX_SCHEMA_ID = 2**31 - 1
_NOT_FOUND_CODES = (40401, 40402, 40403)  # Subject, version and schema.
_NUMERIC_PROPERTY_PATTERN = re.compile(r"timeout|max\.retries|cache\.capacity|.*\.(ms|sec)")

type _PayloadDecoder = Callable[[io.BytesIO, bytes, Any], Any]
"""Takes the payload after the schema id, the whole value, and the serialization context."""


class _RegistryClient:
    """A `SchemaRegistryClient` that raises ConnectionError if it gets no usable response."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._client = SchemaRegistryClient(options)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call_method, getattr(self._client, name))

    @staticmethod
    def _call_method(method: Callable[..., Any], *arguments: object, **options: object) -> Any:
        try:
            return method(*arguments, **options)
        except SchemaRegistryError:
            raise
        except Exception as error:
            raise ConnectionError(f"cannot reach the Schema Registry: {error}") from None


class RegistryDecoder:
    """Decodes framed values with their writer's schema, and other values with `decode_json`.

    confluent-kafka parses the framing and resolves Protobuf schemas. Its deserializers are not
    called for each record: they need the message class in advance, and resolve the schema again
    on every call.
    """

    def __init__(self, config: Mapping[str, str], decode_json: ValueDecoder) -> None:
        # The worker retries, and can be stopped between attempts.
        options: dict[str, Any] = {"timeout": 5, "max.retries": 0}
        options |= {name: _convert_property(name, text) for name, text in config.items()}
        try:
            self._client = _RegistryClient(options)
            # A client caches schemas without regard to their format, so Protobuf has its own.
            self._protobuf_client = _RegistryClient(options)
        except (OSError, TypeError, ValueError) as error:
            problem = "the URL must start with http" if "Invalid url" in str(error) else error
            raise SettingsError(f"the Schema Registry settings are not valid: {problem}") from None
        self._decode_json = decode_json
        self._decoders: dict[object, _PayloadDecoder] = {}
        self._failures: dict[object, tuple[float, str]] = {}

    def decode_value(self, value: bytes, headers: Headers) -> Any:
        context = None
        if headers and SCHEMA_ID_HEADER in dict(headers):
            context = SerializationContext("", MessageField.VALUE, headers)  # type: ignore[arg-type]
        elif not value or value[0] > 1:
            return self._decode_json(value)
        schema_id = SchemaId("AVRO")
        try:
            payload = dual_schema_id_deserializer(value, context, schema_id)
        except SerializationError, ValueError, struct.error:
            raise EventError("the Schema Registry framing is truncated or not valid") from None
        key = schema_id.id if schema_id.guid is None else str(schema_id.guid)
        decode_payload = self._decoders.get(key) or self._load_decoder(key)
        return decode_payload(payload, value, context)

    def _load_decoder(self, key: Any) -> _PayloadDecoder:
        """Fetch a schema by id or GUID. A failure is cached too, for a limited time."""
        expiry_time, cause = self._failures.get(key, (0.0, ""))
        if time.monotonic() >= expiry_time:
            if len(self._failures) + len(self._decoders) >= _MAX_CACHED_SCHEMAS:
                self._failures, self._decoders = {}, {}
            try:
                self._decoders[key] = self._create_decoder(key)
                return self._decoders[key]
            except SchemaRegistryError as error:
                cause = _classify_error(error, key)
            self._failures[key] = time.monotonic() + FAILURE_CACHE_SECONDS, cause
        raise EventError(cause)

    def _create_decoder(self, key: int | str) -> _PayloadDecoder:
        schema = _fetch_schema(self._client, key, None)
        if schema.schema_type == "JSON":
            return lambda payload, *_: self._decode_json(payload.read())
        if schema.schema_type == "PROTOBUF":
            serialized = _fetch_schema(self._protobuf_client, key, "serialized")
            return _ProtobufDecoder(self._protobuf_client, serialized).decode_payload
        parsed = self._parse_avro(schema, {}, set())
        return lambda payload, *_: fastavro.schemaless_reader(payload, parsed, None)

    def _parse_avro(self, schema: Schema, named_types: dict[str, Any], visited: set[Any]) -> Any:
        for reference in schema.references or ():
            version: Any = (reference.subject, reference.version)
            if version not in visited:
                visited.add(version)
                # Records outlive the soft deletion of a schema that theirs refers to.
                registered = self._client.get_version(*version, deleted=True)
                self._parse_avro(registered.schema, named_types, visited)
        return fastavro.parse_schema(json.loads(schema.schema_str or ""), named_types)


class _ProtobufDecoder(ProtobufDeserializer):
    """Decodes any message type of one schema to a dict."""

    def __init__(self, client: Any, schema: Schema) -> None:
        super().__init__(empty_pb2.Empty, schema_registry_client=client)
        file_proto, pool = self._get_parsed_schema(schema)
        file = pool.FindFileByName(file_proto.name)
        self._get_message_class = functools.cache(
            lambda *path: message_factory.GetMessageClass(
                self._get_message_desc(pool, file, list(path))
            )
        )

    def decode_payload(self, _: io.BytesIO, value: bytes, context: Any) -> Any:
        schema_id = SchemaId("PROTOBUF")  # Its framing goes on with the message's index path.
        payload = dual_schema_id_deserializer(value, context, schema_id)
        message_class = self._get_message_class(*schema_id.message_indexes or ())
        return json_format.MessageToDict(
            message_class.FromString(payload.read()),
            always_print_fields_with_no_presence=True,  # A zero is a value, not a missing field.
            preserving_proto_field_name=True,
            unquote_int64_if_possible=True,
        )


def _convert_property(name: str, text: str) -> object:
    try:
        return float(text) if _NUMERIC_PROPERTY_PATTERN.fullmatch(name) else text
    except ValueError:
        raise SettingsError(f"the property schema.registry.{name} must be a number") from None


def _fetch_schema(client: Any, key: int | str, schema_format: str | None) -> Any:
    if isinstance(key, str):
        return client.get_schema_by_guid(key, fmt=schema_format)
    if key > _MAX_SCHEMA_ID:
        raise EventError(f"the schema id {key} is out of range")
    return client.get_schema(key, fmt=schema_format)


def _classify_error(error: SchemaRegistryError, key: int | str) -> str:
    """Return the cause if the record's schema is unknown. Raise for an outage or a refusal."""
    status = error.http_status_code
    # A registry that predates GUIDs has no route for them.
    if error.error_code in _NOT_FOUND_CODES or (status == 404 and isinstance(key, str)):
        return f"the Schema Registry has no schema {key}, or lacks one that it refers to"
    if status in (401, 403):
        raise KafkaError(f"the Schema Registry refused the credentials (HTTP {status})") from None
    raise ConnectionError(f"the Schema Registry responded with HTTP {status}") from None

"""Schema Registry framing, with the real client library and a small registry on loopback."""

import base64
import io
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import fastavro
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from streamiforest.kafka import KafkaError
from tests.kafka.cluster import PASSWORD, compute_scores, create_detector, generate_payments

pytestmark = pytest.mark.slow  # Importing the registry client takes a second.

GUID = uuid.UUID(int=7)
GEO = {"type": "record", "name": "Geo", "fields": [{"name": "country", "type": "string"}]}
FIELD_TYPES = {"card": "string", "amount": "double", "items": ["null", "int"], "geo": "Geo"}
PAYMENT = {
    "type": "record",
    "name": "Payment",
    "fields": [{"name": name, "type": field_type} for name, field_type in FIELD_TYPES.items()],
}


def describe_message(name, **field_types):
    fields = []
    for number, (field_name, field_type) in enumerate(field_types.items(), 1):
        is_message = field_type.startswith(".")
        kind = {"type_name": field_type} if is_message else {}
        kind["type"] = "TYPE_MESSAGE" if is_message else f"TYPE_{field_type.upper()}"
        fields.append({"name": field_name, "number": number, "label": "LABEL_OPTIONAL", **kind})
    return {"name": name, "field": fields}


GEO_FILE = descriptor_pb2.FileDescriptorProto(
    name="geo.proto", syntax="proto3", message_type=[describe_message("Geo", country="string")]
)
PAYMENT_FILE = descriptor_pb2.FileDescriptorProto(
    name="payment.proto",
    syntax="proto3",
    dependency=["geo.proto"],
    message_type=[
        describe_message("Refund", reason="string"),
        describe_message("Payment", card="string", amount="double", items="int64", geo=".Geo"),
    ],
)


def describe_protobuf(file_proto, **fields):
    serialized = base64.b64encode(file_proto.SerializeToString()).decode()
    return {"schemaType": "PROTOBUF", "schema": serialized, **fields}


AVRO_SCHEMA = {
    "schema": json.dumps(PAYMENT),
    "references": [{"name": "Geo", "subject": "geo", "version": 1}],
}
RESPONSES = {
    "/schemas/ids/1": AVRO_SCHEMA,
    f"/schemas/guids/{GUID}": AVRO_SCHEMA,
    "/subjects/geo/versions/1": {
        "subject": "geo",
        "id": 9,
        "version": 1,
        "schema": json.dumps(GEO),
    },
    "/schemas/ids/2": {"schemaType": "JSON", "schema": "{}"},
    "/schemas/ids/3": describe_protobuf(
        PAYMENT_FILE, references=[{"name": "geo.proto", "subject": "geo-proto", "version": 1}]
    ),
    "/subjects/geo-proto/versions/1": describe_protobuf(
        GEO_FILE, subject="geo-proto", id=10, version=1
    ),
    "/schemas/ids/4": AVRO_SCHEMA | {"references": [{"name": "G", "subject": "x", "version": 1}]},
}


class RegistryHandler(BaseHTTPRequestHandler):
    """All referenced subjects are soft-deleted, so they need deleted=true."""

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        query = {name: values[0].lower() for name, values in parse_qs(url.query).items()}
        server.paths.append(url.path)
        body, status = RESPONSES.get(url.path), 200
        if self.headers["Authorization"] != f"Basic {base64.b64encode(server.login).decode()}":
            body, status = {"error_code": 401, "message": "Unauthorized"}, 401
        elif server.outage_count:
            server.outage_count -= 1
            body, status = {"error_code": 50001, "message": "Store error"}, 500
        elif "/subjects/" in url.path and (body is None or query.get("deleted") != "true"):
            body, status = {"error_code": 40402, "message": "Version not found"}, 404
        elif body is None:
            body, status = {"error_code": 40403, "message": "Schema not found"}, 404
        elif body.get("schemaType") == "PROTOBUF" and query.get("format") != "serialized":
            body = body | {"schema": 'syntax = "proto3";'}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    with HTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        server.login, server.outage_count, server.paths = f"reader:{PASSWORD}".encode(), 0, []
        numeric = {"timeout": "30.5", "cache.capacity": "10", "retries.wait.ms": "1"}
        properties = {f"schema.registry.{name}": text for name, text in numeric.items()}
        server.options = {
            "schema_registry": f"http://127.0.0.1:{server.server_port}",
            "properties": properties | {"basic.auth.user.info": server.login.decode()},
        }
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def create_prefix(schema_id):
    return b"\0" + schema_id.to_bytes(4)


def encode_avro(event):
    named_types, buffer = {}, io.BytesIO()
    fastavro.parse_schema(GEO, named_types)
    fastavro.schemaless_writer(buffer, fastavro.parse_schema(PAYMENT, named_types), event)
    return buffer.getvalue()


def encode_protobuf(event):
    pool = descriptor_pool.DescriptorPool()
    pool.Add(GEO_FILE)
    pool.Add(PAYMENT_FILE)
    message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("Payment"))
    return message_class(**event).SerializeToString()


def test_every_format_and_framing_gives_the_same_events(fake, registry):
    second_message = b"\x02\x02"  # An index path of length 1, holding 1, in zigzag encoding.
    guid_prefix = b"\x01" + GUID.bytes
    encoders = [
        lambda event: (create_prefix(1) + encode_avro(event), None),
        lambda event: (guid_prefix + encode_avro(event), None),
        lambda event: (encode_avro(event), guid_prefix),
        lambda event: (create_prefix(2) + json.dumps(event).encode(), None),
        lambda event: (create_prefix(3) + second_message + encode_protobuf(event), None),
        lambda event: (encode_protobuf(event), create_prefix(3) + second_message),
        lambda event: (event, None),
    ]
    events = [event | {"items": event["items"] - 1} for event in generate_payments(280)]
    for index, event in enumerate(events):
        value, header = encoders[index % len(encoders)](event)
        fake.send_record(value, headers=[("__value_schema_id", header)] if header else [])
    fake.run_until_caught_up(envelope=True, **registry.options)
    assert fake.read_topic(fake.dead_letter) == []
    outputs = [json.loads(record.value) for record in fake.read_topic(fake.scored)]
    assert [output["event"] for output in outputs] == events
    assert [output["score"] for output in outputs] == compute_scores(events)


def test_undecodable_records_are_dead_letters_and_unknown_ids_are_cached(fake, registry):
    (event,) = generate_payments(1)
    values = [create_prefix(404) + b"x"] * 50
    values += [create_prefix(4) + b"x", create_prefix(2**32 - 1), b"\x01short", b"\0"]
    values += [create_prefix(1) + encode_avro(event)[:-9], create_prefix(3) + b"\x02\x10"]
    fake.send_events([*values, event])
    assert fake.run_until_caught_up(**registry.options).totals["events"] == 1
    dead_letters = fake.read_topic(fake.dead_letter)
    assert [record.value for record in dead_letters] == values
    assert "no schema 404" in dead_letters[0].get_header("error")
    assert "refers to" in dead_letters[50].get_header("error")
    assert registry.paths.count("/schemas/ids/404") == 1


@pytest.mark.parametrize("partition_count", [1, 2], ids=["while-scoring", "at-start-up"])
def test_registry_outage_is_retried(fake, registry, partition_count, caplog):
    registry.outage_count = 2
    fake.add_partitions(fake.input, partition_count)
    for event in generate_payments(20):
        fake.send_record(create_prefix(1) + encode_avro(event))
    worker = fake.run_until_caught_up(create_detector(entities=["card"]), **registry.options)
    assert (worker.totals["events"], worker.totals["dead letters"]) == (20, 0)
    assert "Schema Registry responded with HTTP 500" in caplog.text


def test_refused_registry_credentials_stop_the_worker(fake, registry):
    registry.login = b"reader:another"
    fake.send_events(create_prefix(1) + encode_avro(event) for event in generate_payments(20))
    with pytest.raises(KafkaError, match="Schema Registry refused the credentials"):
        fake.run_until_caught_up(**registry.options)
    assert fake.commits == {}

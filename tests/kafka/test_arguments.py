"""Arguments and client properties, which are validated before any connection is opened."""

import socket
import subprocess
import sys

import pytest

from streamiforest import Detector, SettingsError
from streamiforest.kafka import KafkaWorker, properties
from streamiforest.kafka.clients.kafka_python_options import convert_properties

VALID = {"bootstrap_servers": "127.0.0.1:1", "input": "in", "group": "g", "scored": "out"}
FLAGS = ["-b", "127.0.0.1:1", "--input", "in", "--group", "g", "--scored", "out"]
TLS = {"security.protocol": "SSL"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"anomalies": "in"}, "'in' is both an input and an output"),
        ({"input": "in,in.dead-letter"}, "'in.dead-letter' is both an input and an output"),
        ({"normal": "out"}, "'out' is named twice"),
        ({"labels": "in"}, "'in' is named twice"),
        ({"scored": None}, "name an output"),
        ({"scored": "a b"}, "'a b' is not a topic name"),
        ({"bootstrap_servers": None}, "name a broker"),
        ({"bootstrap_servers": "kafka://me:hunter2@127.0.0.1:1"}, "host:port"),
        ({"client": "java"}, "Choose kafka-python or confluent"),
        ({"rekey": True}, "`rekey` needs `entities` or `by`"),
        ({"snapshot_interval": 0}, "must be above 0"),
        ({"interval": "soon"}, "`interval` 'soon' is not valid"),
        ({"properties": {"sasl.pasword": "hunter2"}}, "did you mean 'sasl.password'"),
        ({"properties": {"sasl.password": "hunter2"}}, "need security.protocol"),
        ({"properties": {"security.protocol": "hunter2"}}, "must be one of"),
        ({"properties": {"security.protocol": "sasl_ssl"}}, "needs .* sasl.mechanism"),
        ({"properties": {"session.timeout.ms": "hunter2"}}, "must be a whole number"),
        ({"properties": {"max.poll.records": "0"}}, "must be a whole number above 0"),
        ({"properties": {"enable.auto.commit": True}}, "is set by streamiforest"),
        ({"properties": {"acks": 1}}, "is set by streamiforest"),
        ({"properties": {"ssl.context": "hunter2"}}, "has no property 'ssl.context'"),
        ({"properties": {"ssl.ca.location": "hunter2.pem"}}, "does not exist"),
        ({"properties": TLS | {"ssl.ca.pem": "hunter2"}}, "ssl.ca.pem cannot be loaded"),
        ({"properties": TLS | {"ssl.crl.location": __file__}}, "ssl.crl.location cannot be loaded"),
        ({"properties": {"ssl.truststore.password": "hunter2"}}, "give a PEM file"),
        pytest.param(
            {"schema_registry": "ftp://me:hunter2@127.0.0.1:1"},
            "must start with http",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_invalid_argument_is_named_without_showing_secrets(changes, message):
    with pytest.raises(SettingsError, match=message) as raised:
        KafkaWorker(**VALID | changes)
    assert "hunter2" not in str(raised.value)
    assert "--" not in str(raised.value)


def test_settings_that_conflict_with_the_arguments():
    with pytest.raises(SettingsError, match="did you mean 'card'"):
        KafkaWorker(Detector(entities=["card"]), rekey="crad", **VALID)
    with pytest.raises(SettingsError, match="not both"):
        KafkaWorker(Detector(time="ts"), record_time=True, **VALID)


def test_malformed_property_is_not_echoed():
    with pytest.raises(SettingsError, match="name=value") as raised:
        properties.parse_property("sasl.password:hunter2==")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_java_properties_file(tmp_path, line_end):
    lines = [
        "! comment",
        r"bootstrap.servers: SASL_SSL\://a\:9093, SASL_SSL://[::1]:9093  ",
        "sasl.mechanism PLAIN",
        "sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\",
        r'    username="j\u00fcrgen" password="a\\"b\\\\";',
        "value.deserializer=org.apache.kafka.common.serialization.StringDeserializer",
        "message.max.bytes=1000000",
        "max.poll.records = 50",
    ]
    path = tmp_path / "client.properties"
    path.write_bytes(line_end.join(lines).encode("utf-8-sig"))
    validated = properties.validate_properties(properties.read_properties_file(path), None, None)
    expected = {"bootstrap.servers": "a:9093,[::1]:9093", "security.protocol": "SASL_SSL"}
    expected |= {"sasl.mechanism": "PLAIN", "sasl.username": "jürgen", "sasl.password": 'a"b\\'}
    defaults = properties.validate_properties({}, "a", None).client
    assert validated.client == defaults | expected
    assert validated.max_poll_records == 50


def test_environment_without_the_variables_that_kubernetes_sets():
    suffixes = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_METRICS", "PORT", "PORT_9092_TCP"]
    suffixes += ["PORT_9092_TCP_ADDR", "BOOTSTRAP_SERVICE_HOST", "BOOTSTRAP_PORT_9091_TCP_PORT"]
    environment = {f"STREAMIFOREST_KAFKA_{suffix}": "10.0.0.1" for suffix in suffixes}
    environment |= {"KAFKA_BOOTSTRAP_SERVERS": "a:1", "KAFKA_PORT": "x"}
    environment["STREAMIFOREST_KAFKA_SASL_KERBEROS_SERVICE_NAME"] = "kafka"
    expected = {"bootstrap.servers": "a:1", "sasl.kerberos.service.name": "kafka"}
    assert properties.read_environment(environment) == expected


def test_keepalive_becomes_a_socket_option():
    options = convert_properties({"socket.keepalive.enable": "true"})
    assert (socket.SOL_SOCKET, socket.SO_KEEPALIVE, True) in options["socket_options"]


def run_command(*arguments, hidden_modules=()):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden_modules}));"
        "from streamiforest.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "kafka", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_help_needs_neither_the_extra_nor_numpy():
    result = run_command("--help", hidden_modules=["kafka", "confluent_kafka", "numpy"])
    assert result.returncode == 0
    assert "--exactly-once" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "hidden_modules", "message"),
    [
        ([], ["kafka"], "pip install '.[kafka]'"),
        (["--client", "confluent"], ["confluent_kafka"], "pip install '.[confluent]'"),
        (["--schema-registry", "http://127.0.0.1:1"], ["fastavro"], "pip install '.[registry]'"),
        (["--state", "backtest.state"], [], "unrecognized arguments: --state"),
        (["--rekey"], [], "--rekey needs --entity or --by"),
    ],
)
def test_command_names_the_cause_and_exits_with_status_2(flags, hidden_modules, message):
    result = run_command(*FLAGS, *flags, hidden_modules=hidden_modules)
    assert result.returncode == 2
    assert message in result.stderr

"""Credentials, TLS, permissions, and the messages for failures at start-up."""

import logging
import shutil
import socket
import ssl
import subprocess

import pytest
from confluent_kafka import admin

from streamiforest.kafka import KafkaError, KafkaWorker
from streamiforest.kafka.clients import protocols
from streamiforest.kafka.clients.kafka_python_options import convert_properties
from tests.kafka.cluster import (
    PASSWORD,
    TIMEOUT_SECONDS,
    create_detector,
    generate_payments,
    wait_until,
)


@pytest.fixture
def short_connect_timeout(monkeypatch):
    monkeypatch.setattr(protocols, "CONNECT_TIMEOUT_SECONDS", 4.0)


def create_login(broker, protocol="SASL_PLAINTEXT", **changes):
    properties = {"security.protocol": protocol, "sasl.mechanism": "PLAIN"}
    properties |= {"sasl.username": "worker", "sasl.password": PASSWORD}
    properties |= {name.replace("_", "."): value for name, value in changes.items()}
    return {"bootstrap_servers": broker.get_address(protocol), "properties": properties}


def allow_guest(cluster, *rules):
    """Add ACLs of (resource type, name, pattern type, operation). All else is denied."""
    bindings = [admin.AclBinding(*rule[:3], "User:guest", "*", rule[3], "ALLOW") for rule in rules]
    for future in cluster.admin.create_acls(bindings).values():
        future.result()
    acl_filter = admin.AclBindingFilter("ANY", None, "ANY", "User:guest", None, "ANY", "ANY")
    wait_until(lambda: {*bindings} <= {*cluster.admin.describe_acls(acl_filter).result()}, "ACLs")


def apply_documented_acls(cluster, output_operation="WRITE"):
    for topic in (cluster.input, cluster.scored, cluster.dead_letter, cluster.labels):
        cluster.create_topic(topic)
    cluster.create_topic(cluster.state, 1, {"cleanup.policy": "compact"})
    allow_guest(
        cluster,
        ("GROUP", cluster.group, "LITERAL", "READ"),
        ("TRANSACTIONAL_ID", f"{cluster.group}-", "PREFIXED", "WRITE"),
        *(("TOPIC", t, "LITERAL", "READ") for t in (cluster.input, cluster.labels, cluster.state)),
        *(("TOPIC", t, "LITERAL", "WRITE") for t in (cluster.dead_letter, cluster.state)),
        ("TOPIC", cluster.scored, "LITERAL", output_operation),
    )


def test_worker_restarts_under_exactly_the_documented_acls(broker, cluster, client, exactly_once):
    apply_documented_acls(cluster)
    options = {"client": client, "exactly_once": exactly_once, "labels": cluster.labels}
    cluster.send_events([{"event_id": "unknown", "is_anomaly": True}], cluster.labels)
    for seed in range(2):
        events = generate_payments(150, seed)
        cluster.send_events(event | {"id": f"{seed}-{n}"} for n, event in enumerate(events))
        login = create_login(broker, sasl_username="guest")
        cluster.run_until_caught_up(create_detector(event_id="id"), **options, **login)
    cluster.assert_matches_reference_run(factory=lambda: create_detector(event_id="id"))


def test_output_that_may_not_be_written_loses_nothing(broker, cluster, client, exactly_once):
    apply_documented_acls(cluster, output_operation="DESCRIBE")
    cluster.send_events(generate_payments(50))
    options = {"client": client, "exactly_once": exactly_once}
    with pytest.raises(KafkaError, match=r"(?i)topic ?authorization ?failed"):
        cluster.run_until_caught_up(**options, **create_login(broker, sasl_username="guest"))
    assert cluster.get_committed_offsets() == {}


def test_topic_that_may_not_be_created(broker, cluster, client):
    for topic in (cluster.input, cluster.scored, cluster.dead_letter):
        cluster.create_topic(topic, 2)
    allow_guest(cluster, ("TOPIC", cluster.name, "PREFIXED", "DESCRIBE"))
    with pytest.raises(KafkaError, match=f"'{cluster.state}'.*cannot be created.*=compact"):
        cluster.run_until_caught_up(client=client, **create_login(broker, sasl_username="guest"))


def test_sasl_over_tls_from_file_environment_and_flag(
    broker, certificate, cluster, workers, client, tmp_path
):
    path = tmp_path / "client.properties"
    path.write_text(
        "# as a Java client has it\r\nsecurity.protocol=SASL_SSL\r\nsasl.mechanism : PLAIN\r\n"
        "sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\\r\n"
        "  username='worker' password='overridden';\r\nacks=all\r\nmax.poll.records=500\r\n"
        "value.deserializer=org.apache.kafka.common.serialization.StringDeserializer\r\n"
        "message.max.bytes=1000000\r\nsocket.keepalive.enable=true\r\n",
        encoding="utf-8-sig",
    )
    cluster.create_topic(cluster.input)
    cluster.send_events(generate_payments(200))
    environment = {"SASL_PASSWORD": PASSWORD, "SERVICE_HOST": "127.0.0.1"}
    worker = workers.start_worker(
        *("-F", path, "-X", f"ssl.ca.location={certificate}", "--verbose", "--until-caught-up"),
        client=client,
        address=f"SASL_SSL://{broker.get_address('SASL_SSL')}",
        environment={f"STREAMIFOREST_KAFKA_{name}": value for name, value in environment.items()},
    )
    assert worker.wait(TIMEOUT_SECONDS) == 0
    assert PASSWORD not in workers.read_log(worker)
    cluster.assert_matches_reference_run()


@pytest.mark.parametrize("form", ["directory", "text"])
def test_ca_as_a_directory_or_as_text(broker, certificate, cluster, client, form, tmp_path):
    trust = {"ssl_ca_pem": certificate.read_text()}
    if form == "directory":
        shutil.copy(certificate, tmp_path)
        subprocess.run(["openssl", "rehash", tmp_path], check=True)
        trust = {"ssl_ca_location": str(tmp_path)}
    cluster.create_topic(cluster.input)
    cluster.send_events(generate_payments(20))
    cluster.run_until_caught_up(client=client, **create_login(broker, "SASL_SSL", **trust))
    cluster.assert_matches_reference_run()


@pytest.mark.slow
def test_revocation_list_is_enforced_for_kafka_python(tmp_path):
    """The test broker's certificate is self-signed, and OpenSSL exempts those from the check."""

    def run_openssl(arguments):
        subprocess.run(
            ["openssl", *arguments.split()], cwd=tmp_path, check=True, capture_output=True
        )

    def run_handshake(crl_name):
        properties = {"security.protocol": "SSL", "ssl.ca.location": str(tmp_path / "ca.pem")}
        properties["ssl.crl.location"] = str(tmp_path / crl_name)
        client_context = convert_properties(properties)["ssl_context"]
        server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server_context.load_cert_chain(tmp_path / "leaf.pem", tmp_path / "leaf.key")
        to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = client_context.wrap_bio(to_client, to_server, server_hostname="broker")
        server = server_context.wrap_bio(to_server, to_client, server_side=True)
        for peer in (client, server):
            with pytest.raises(ssl.SSLWantReadError):
                peer.do_handshake()
        client.do_handshake()

    (tmp_path / "index").touch()
    (tmp_path / "ca.conf").write_text("[ca]\ndefault_ca=test\n[test]\ndatabase=index\n")
    request = "req -x509 -newkey ed25519 -nodes"
    run_openssl(f"{request} -subj /CN=ca -keyout ca.key -out ca.pem")
    run_openssl(
        f"{request} -subj /CN=broker -keyout leaf.key -out leaf.pem -CA ca.pem -CAkey ca.key"
    )
    authority = "ca -config ca.conf -cert ca.pem -keyfile ca.key -md default"
    run_openssl(f"{authority} -gencrl -crldays 1 -out empty.crl")
    run_openssl(f"{authority} -revoke leaf.pem")
    run_openssl(f"{authority} -gencrl -crldays 1 -out revoked.crl")
    run_handshake("empty.crl")
    with pytest.raises(ssl.SSLCertVerificationError, match="certificate revoked"):
        run_handshake("revoked.crl")


def test_scram_and_no_secret_in_an_applications_debug_log(broker, cluster, client, caplog):
    credential = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_256, 4096)
    user = admin.UserScramCredentialUpsertion("worker", credential, PASSWORD.encode(), b"salt" * 4)
    cluster.admin.alter_user_scram_credentials([user])["worker"].result()
    cluster.create_topic(cluster.input)
    cluster.send_events(generate_payments(50))
    logging.getLogger("kafka").setLevel(logging.NOTSET)
    with caplog.at_level(logging.DEBUG):
        login = create_login(broker, sasl_mechanism="SCRAM-SHA-256")
        cluster.run_until_caught_up(client=client, **login)
    cluster.assert_matches_reference_run()
    assert caplog.text
    assert PASSWORD not in caplog.text
    assert "card-" not in caplog.text


def test_wrong_password(broker, cluster, client, caplog):
    login = create_login(broker, sasl_password="wrong-secret")
    with pytest.raises(KafkaError, match=r"(?i)authentication failed") as raised:
        cluster.run_until_caught_up(client=client, **login)
    assert "wrong-secret" not in f"{raised.value} {caplog.text}"


@pytest.mark.usefixtures("short_connect_timeout")
def test_untrusted_certificate(broker, cluster, client):
    with pytest.raises(KafkaError, match="certificate verify failed"):
        cluster.run_until_caught_up(client=client, **create_login(broker, "SASL_SSL"))


@pytest.mark.slow
@pytest.mark.usefixtures("short_connect_timeout")
def test_unreachable_broker(client):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        topics = {"input": "a", "group": "g", "scored": "b"}
        with pytest.raises(KafkaError, match=rf"{address}.*(?i:refused)"):
            KafkaWorker(bootstrap_servers=address, client=client, **topics).run()


def test_missing_input_topic_is_named_and_not_created(cluster, client):
    with pytest.raises(KafkaError, match=f"the input topic '{cluster.input}' does not exist"):
        cluster.run_until_caught_up(client=client)
    assert not [name for name in cluster.list_topics() if name.startswith(cluster.name)]


def test_input_deleted_while_running_is_named_and_not_created(cluster, workers, client):
    cluster.create_topic(cluster.input)
    worker = workers.start_worker(client=client)
    workers.wait_for_members(1)
    cluster.admin.delete_topics([cluster.input])[cluster.input].result()
    assert worker.wait(TIMEOUT_SECONDS) == 2
    assert f"the input topic '{cluster.input}' does not exist" in workers.read_log(worker)
    assert cluster.input not in cluster.list_topics()

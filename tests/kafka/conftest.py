import os
import subprocess

import pytest

from scripts.broker import Broker, find_missing_tool
from streamiforest.kafka import alert_feed, worker
from tests.kafka.broker_cluster import BrokerCluster
from tests.kafka.cluster import PASSWORD
from tests.kafka.fake_cluster import FakeCluster
from tests.kafka.worker_processes import WorkerProcesses


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "java" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.kafka)


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    """Keep a developer's own cluster, credentials and pagers out of the tests."""
    prefixes = ("KAFKA_BOOTSTRAP_SERVERS", "STREAMIFOREST_KAFKA_", "STREAMIFOREST_NOTIFY")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        monkeypatch.delenv(name)


@pytest.fixture
def fake(monkeypatch):
    """An in-memory cluster with an empty input topic, to which every worker connects."""
    cluster = FakeCluster()
    cluster.create_topic(cluster.input)
    for module in (worker, alert_feed):
        monkeypatch.setattr(module, "load_client", lambda *_: cluster)
    return cluster


@pytest.fixture(scope="session")
def java():
    if tool := find_missing_tool():
        message = f"the Kafka tests need {tool} to start a broker"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)


@pytest.fixture(scope="session")
def certificate(java, tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, with its key store beside it."""
    pem = tmp_path_factory.mktemp("tls") / "broker.pem"
    store = ["-keystore", pem.with_suffix(".p12"), "-storepass", PASSWORD, "-alias", "broker"]
    subject = ["-dname", "CN=broker", "-ext", "SAN=IP:127.0.0.1", "-keyalg", "RSA"]
    subprocess.run(["keytool", "-genkeypair", *store, *subject], check=True, capture_output=True)
    export = ["keytool", "-exportcert", "-rfc", "-file", pem, *store]
    subprocess.run(export, check=True, capture_output=True)
    return pem


@pytest.fixture(scope="session")
def broker(certificate):
    """A shared broker. The SASL user `worker` may do anything, and `guest` only what ACLs allow."""
    login = "org.apache.kafka.common.security.plain.PlainLoginModule required "
    login += f'user_worker="{PASSWORD}" user_guest="{PASSWORD}";'
    properties = {
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
        "ssl.keystore.location": certificate.with_suffix(".p12"),
        "ssl.keystore.password": PASSWORD,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:worker",
    }
    for listener in ("listener.name.sasl_plaintext", "listener.name.sasl_ssl"):
        properties[f"{listener}.plain.sasl.jaas.config"] = login
        properties[f"{listener}.scram-sha-256.sasl.jaas.config"] = (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        )
    with Broker(protocols=("SASL_PLAINTEXT", "SASL_SSL"), properties=properties) as started:
        yield started


@pytest.fixture
def cluster(broker):
    with BrokerCluster(broker.get_address()) as connected:
        yield connected


@pytest.fixture
def workers(cluster, tmp_path):
    with WorkerProcesses(cluster, tmp_path) as processes:
        yield processes


@pytest.fixture(params=["kafka-python", "confluent"])
def client(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["at-least-once", "exactly-once"])
def exactly_once(request):
    return request.param

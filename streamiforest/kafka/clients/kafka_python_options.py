"""Converts Kafka's dotted property names to kafka-python's keyword arguments."""

import socket
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import kafka

from streamiforest.errors import SettingsError
from streamiforest.kafka.clients import protocols
from streamiforest.settings import format_name_suggestion

_LIBRARY_DEFAULTS = kafka.KafkaConsumer.DEFAULT_CONFIG | kafka.KafkaProducer.DEFAULT_CONFIG
# These default to None like the text options, but take Python objects.
_OBJECT_OPTIONS = ("api_version", "sasl_oauth_token_provider", "ssl_context")
_OPTION_NAMES = {name.replace("_", "."): name for name in _LIBRARY_DEFAULTS} | {
    "fetch.message.max.bytes": "max_partition_fetch_bytes",
    "fetch.wait.max.ms": "fetch_max_wait_ms",
    "max.in.flight": "max_in_flight_requests_per_connection",
    "message.send.max.retries": "retries",
    "message.timeout.ms": "delivery_timeout_ms",
    "queue.buffering.max.ms": "linger_ms",
    "sasl.password": "sasl_plain_password",
    "sasl.username": "sasl_plain_username",
    "socket.receive.buffer.bytes": "receive_buffer_bytes",
    "socket.send.buffer.bytes": "send_buffer_bytes",
    "socket.timeout.ms": "request_timeout_ms",
    "ssl.ca.location": "ssl_cafile",
    "ssl.certificate.location": "ssl_certfile",
    "ssl.cipher.suites": "ssl_ciphers",
    "ssl.crl.location": "ssl_crlfile",
    "ssl.key.location": "ssl_keyfile",
    "ssl.key.password": "ssl_password",
    "topic.metadata.refresh.interval.ms": "metadata_max_age_ms",
}
# Properties that have no option of their own, with their defaults.
_DERIVED_PROPERTIES = {
    "compression.type": "none",
    "enable.ssl.certificate.verification": True,
    "socket.keepalive.enable": False,
    "socket.nagle.disable": True,
    "ssl.ca.pem": None,
    "ssl.endpoint.identification.algorithm": "https",
}
_WORKER_DEFAULTS = {
    "auto_offset_reset": "none",
    "enable_auto_commit": False,
    "enable_idempotence": True,
    "fetch_max_wait_ms": 100,
    "max_partition_fetch_bytes": 8 * 2**20,  # A poll ends with its fetch, and costs a commit.
    "max_request_size": protocols.MAX_RECORD_BYTES,
    "metrics_enabled": False,
    "reconnect_backoff_max_ms": 1000,
    "retry_backoff_ms": 20,
}


def convert_properties(properties: Mapping[str, str]) -> dict[str, Any]:
    """Return the keyword arguments of all three client classes. Errors never show a value."""
    if properties.get("sasl.mechanism") == "OAUTHBEARER":
        raise SettingsError("sasl.mechanism=OAUTHBEARER needs `client` confluent")
    options: dict[str, Any] = {"bootstrap_timeout_ms": protocols.CONNECT_TIMEOUT_SECONDS * 1000}
    options |= _WORKER_DEFAULTS
    derived: dict[str, Any] = dict(_DERIVED_PROPERTIES)
    for name, text in properties.items():
        if name in derived:
            derived[name] = _convert_value(name, text, derived[name])
        elif (option := _OPTION_NAMES.get(name)) and option not in _OBJECT_OPTIONS:
            options[option] = _convert_value(name, text, _LIBRARY_DEFAULTS[option])
        else:
            suggestion = "" if option else format_name_suggestion(name, [*_OPTION_NAMES, *derived])
            raise SettingsError(
                f"kafka-python has no property {name!r}{suggestion} "
                "(`client` confluent takes all of librdkafka's)"
            )
    if derived["compression.type"] != "none":
        options["compression_type"] = derived["compression.type"]
    options["socket_options"] = [
        (socket.IPPROTO_TCP, socket.TCP_NODELAY, derived["socket.nagle.disable"]),
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, derived["socket.keepalive.enable"]),
    ]
    if options.get("security_protocol", "").endswith("SSL"):
        options["ssl_context"] = _create_ssl_context(options | derived)
    return options


def _create_ssl_context(options: Mapping[str, Any]) -> ssl.SSLContext:
    """kafka-python's own context takes no CA directory or PEM text, and fails on a CRL."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    algorithm = options["ssl.endpoint.identification.algorithm"].lower()
    if algorithm in ("", "none") or not options.get("ssl_check_hostname", True):
        context.check_hostname = False
    if not options["enable.ssl.certificate.verification"]:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    ca_location, ca_text = options.get("ssl_cafile", "probe"), options["ssl.ca.pem"]
    name = "ssl.ca.location"
    try:
        if ca_location != "probe":
            keyword = "capath" if Path(ca_location).is_dir() else "cafile"
            context.load_verify_locations(**{keyword: ca_location})
        elif not ca_text:
            context.load_default_certs()
        if ca_text:
            name = "ssl.ca.pem"
            context.load_verify_locations(cadata=ca_text)
        if crl_path := options.get("ssl_crlfile"):
            name = "ssl.crl.location"
            context.load_verify_locations(cafile=crl_path)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
        if certificate_path := options.get("ssl_certfile"):
            name = "ssl.certificate.location, ssl.key.location or ssl.key.password"
            # Without a password, OpenSSL would prompt on the terminal.
            password = options.get("ssl_password", "")
            context.load_cert_chain(certificate_path, options.get("ssl_keyfile"), password)
        if ciphers := options.get("ssl_ciphers"):
            name = "ssl.cipher.suites"
            context.set_ciphers(ciphers)
    except (OSError, TypeError) as error:
        raise SettingsError(f"the Kafka property {name} cannot be loaded: {error}") from None
    return context


def _convert_value(name: str, text: str, default: object) -> object:
    if isinstance(default, bool):
        if text.lower() not in ("true", "false"):
            raise SettingsError(f"the Kafka property {name} must be true or false")
        return text.lower() == "true"
    if isinstance(default, int | float) or name.endswith(".bytes"):
        if not text.isdecimal():
            raise SettingsError(f"the Kafka property {name} must be a whole number")
        return int(text)
    if not isinstance(default, str | None):
        raise SettingsError(f"the Kafka property {name} cannot be set for kafka-python")
    return text

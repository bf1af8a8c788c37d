"""Client properties under Kafka's dotted names, from files, the environment and arguments.

Any value may be a secret, so no message here shows one.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from streamiforest.errors import MissingExtraError, SettingsError

ENVIRONMENT_PREFIX = "STREAMIFOREST_KAFKA_"

_DEFAULTS = {
    "client.id": "streamiforest",
    # A crashed worker's partitions wait for the first, and its open transaction for the second.
    "session.timeout.ms": "20000",
    "transaction.timeout.ms": "20000",
}
# The delivery guarantees depend on these, so only a value that changes nothing is accepted.
_FIXED_PROPERTIES = {
    "acks": ("all", "-1"),
    "enable.auto.commit": ("false",),
    "enable.idempotence": ("true",),
    "group.id": (),
    "group.protocol": ("classic",),
    "isolation.level": ("read_committed",),
    "partition.assignment.strategy": (),
    "transactional.id": (),
}
# Common in shared files, but without effect: records pass as bytes, up to each topic's size limit.
_IGNORED_PATTERN = re.compile(
    r"(key|value)\.(de)?serializer|specific\.avro\.reader|auto\.register\.schemas"
    r"|message\.max\.bytes|max\.request\.size|schema\.registry\.basic\.auth\.credentials\.source"
)
# Kubernetes defines these variables for a service whose name starts with streamiforest-kafka.
_SERVICE_LINK_PATTERN = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)"
)
_NAME_PATTERN = re.compile(r"[\w.-]+")
_SERVER_PATTERN = re.compile(r"(?:(\w+)://)?((?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?)")
_ALIASES = {
    "basic.auth.credentials.source": "schema.registry.basic.auth.credentials.source",
    "basic.auth.user.info": "schema.registry.basic.auth.user.info",
    "compression.codec": "compression.type",
    "metadata.broker.list": "bootstrap.servers",
    "request.required.acks": "acks",
    "sasl.mechanisms": "sasl.mechanism",
}
_CHOICES = {
    "auto.offset.reset": ("earliest", "latest"),
    "compression.type": ("none", "gzip", "snappy", "lz4", "zstd"),
    "sasl.mechanism": ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "GSSAPI", "OAUTHBEARER"),
    "security.protocol": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
}
_PATH_PROPERTIES = (
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.crl.location",
    "ssl.key.location",
)
_REGISTRY_PREFIX = "schema.registry."


class Properties(NamedTuple):
    """Validated properties, grouped by the component that reads them."""

    client: dict[str, str]
    registry: dict[str, str]
    starts_at_latest: bool
    """Whether a new group starts at the end of its inputs."""
    max_poll_records: int | None

    def __repr__(self) -> str:
        return f"<Properties {', '.join(self.client)}>"


def read_properties_file(path: Path) -> dict[str, str]:
    """Read a Java properties file."""
    try:
        import javaproperties
    except ModuleNotFoundError as error:
        raise MissingExtraError("A properties file", "kafka") from error
    try:
        entries = javaproperties.loads(path.read_text(encoding="utf-8-sig", errors="replace"))
    except ValueError:
        raise SettingsError(f"{path} has a backslash and u that is not a \\uXXXX escape") from None
    if not all(map(_NAME_PATTERN.fullmatch, entries)):
        raise SettingsError(f"{path} has a line that is not written as name=value, in UTF-8")
    return {name: value.strip() for name, value in entries.items()}


def parse_property(text: str) -> tuple[str, str]:
    """Split a `name=value` argument."""
    name, separator, value = (part.strip() for part in text.partition("="))
    if not separator or not _NAME_PATTERN.fullmatch(name):
        raise SettingsError("`properties` has an entry that is not written as name=value")
    return name, value


def read_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Convert STREAMIFOREST_KAFKA_SASL_PASSWORD to sasl.password, and so on."""
    properties = {
        name.removeprefix(ENVIRONMENT_PREFIX).lower().replace("_", "."): value
        for name, value in environment.items()
        if name.startswith(ENVIRONMENT_PREFIX) and not _SERVICE_LINK_PATTERN.fullmatch(name)
    }
    if servers := environment.get("KAFKA_BOOTSTRAP_SERVERS"):
        properties.setdefault("bootstrap.servers", servers)
    return properties


def split_names(names: str | Sequence[str]) -> list[str]:
    """Return the distinct names in one or several comma-separated lists."""
    joined = names if isinstance(names, str) else ",".join(names)
    return list(dict.fromkeys(name.strip() for name in joined.split(",") if name.strip()))


def validate_properties(
    properties: Mapping[str, object] | None,
    bootstrap_servers: str | Sequence[str] | None,
    schema_registry: str | None,
) -> Properties:
    """Validate and group the properties. Later entries win, and then the other two arguments."""
    client = dict(_DEFAULTS)
    for name, value in (properties or {}).items():
        if name == "sasl.jaas.config":
            client |= _parse_jaas_credentials(str(value))
        elif not _IGNORED_PATTERN.fullmatch(name := _ALIASES.get(name, name)):
            client[name] = str(value)
    if schema_registry:
        client[f"{_REGISTRY_PREFIX}url"] = schema_registry
    _set_bootstrap_servers(client, bootstrap_servers or client.get("bootstrap.servers", ""))
    for name, accepted_values in _FIXED_PROPERTIES.items():
        if name in client and client.pop(name).lower() not in accepted_values:
            raise SettingsError(f"the Kafka property {name} is set by streamiforest; remove it")
    for name, choices in _CHOICES.items():
        if name in client:
            client[name] = _match_choice(name, client[name], choices)
    _validate_security(client)
    starts_at_latest = client.pop("auto.offset.reset", None) == "latest"
    poll_limit = client.pop("max.poll.records", None)
    if poll_limit is not None and not (poll_limit.isdecimal() and int(poll_limit)):
        raise SettingsError("the Kafka property max.poll.records must be a whole number above 0")
    names = [name for name in client if name.startswith(_REGISTRY_PREFIX)]
    registry = {name.removeprefix(_REGISTRY_PREFIX): client.pop(name) for name in names}
    return Properties(client, registry, starts_at_latest, int(poll_limit) if poll_limit else None)


def _match_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if choice.lower() == value.lower():
            return choice
    raise SettingsError(f"the Kafka property {name} must be one of {', '.join(choices)}")


def _parse_jaas_credentials(jaas_config: str) -> dict[str, str]:
    matches = re.findall(r"""\b(username|password)\s*=\s*(["'])((?:\\.|[^\\])*?)\2""", jaas_config)
    if len(matches) != 2:
        raise SettingsError('sasl.jaas.config must hold username="..." and password="..."')
    return {f"sasl.{name}": re.sub(r"\\(.)", r"\1", value) for name, _, value in matches}


def _set_bootstrap_servers(client: dict[str, str], servers: str | Sequence[str]) -> None:
    """Remove listener prefixes. A prefix such as SSL:// is the default `security.protocol`."""
    addresses = []
    for server in split_names(servers):
        if not (match := _SERVER_PATTERN.fullmatch(server)):
            raise SettingsError("`bootstrap_servers` must be written as host:port,host:port")
        if (match[1] or "").upper() in _CHOICES["security.protocol"]:
            client.setdefault("security.protocol", match[1])
        addresses.append(match[2])
    if not addresses:
        raise SettingsError("name a broker with `bootstrap_servers`")
    client["bootstrap.servers"] = ",".join(addresses)


def _validate_security(client: Mapping[str, str]) -> None:
    if client.get("security.protocol", "").startswith("SASL"):
        required = ["sasl.mechanism"]
        if client.get("sasl.mechanism", "").startswith(("PLAIN", "SCRAM")):
            required += ["sasl.username", "sasl.password"]
        if missing := [name for name in required if not client.get(name)]:
            raise SettingsError(f"SASL needs the Kafka property {' and '.join(missing)}")
    elif "sasl.password" in client:
        raise SettingsError("SASL credentials need security.protocol=SASL_SSL or SASL_PLAINTEXT")
    for name in _PATH_PROPERTIES:
        if client.get(name, "probe") != "probe" and not Path(client[name]).exists():
            raise SettingsError(f"the file named by the Kafka property {name} does not exist")
    if any(name.startswith("ssl.truststore.") for name in client):
        raise SettingsError("Java trust stores cannot be read; give a PEM file as ssl.ca.location")

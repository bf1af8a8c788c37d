"""Adapters from the client libraries to the interfaces in `protocols`."""

from collections.abc import Mapping
from importlib import import_module

from streamiforest.errors import MissingExtraError, SettingsError
from streamiforest.kafka.clients.protocols import Client

# By client name: the adapter's module, and the extra that installs its library.
_CLIENTS = {"kafka-python": ("kafka_python", "kafka"), "confluent": ("confluent", "confluent")}


def load_client(name: str, properties: Mapping[str, str]) -> Client:
    """Return the named client with its properties validated. No connection is opened."""
    if name not in _CLIENTS:
        raise SettingsError(f"`client` {name!r} is not valid. Choose {' or '.join(_CLIENTS)}")
    module_name, extra = _CLIENTS[name]
    try:
        module = import_module(f"{__name__}.{module_name}")
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"Kafka's {name} client", extra) from error
    client: Client = module.Client(properties)
    return client

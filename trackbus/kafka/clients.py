"""Construction of kafka-python's clients from the settings."""

import contextlib
from collections.abc import Iterator
from functools import lru_cache

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.errors import KafkaError
from kafka.partitioner.default import murmur2

from trackbus.config.loader import ConfigurationError
from trackbus.config.settings import Settings
from trackcore.errors import TrackbusError

MAX_RECORD_BYTES = 20 << 20  # above MAX_EVENT_BYTES, so that an oversized event reaches a stage and is dead-lettered

_BOOTSTRAP_TIMEOUT_MS = 10_000
_CONSUMER_DEFAULTS = {
    "isolation_level": "read_committed",
    "enable_auto_commit": False,
    "allow_auto_create_topics": False,
    "metrics_enabled": False,
    "fetch_max_wait_ms": 100,
    "fetch_max_bytes": 8 << 20,
}
_PRODUCER_DEFAULTS = {
    "max_request_size": MAX_RECORD_BYTES,
    "batch_size": 512 << 10,
    "allow_auto_create_topics": False,
    "metrics_enabled": False,
}


class FatalKafkaError(TrackbusError):
    """A failure that a retry cannot fix."""


@lru_cache(maxsize=100_000)
def compute_partition(key: str, partition_count: int) -> int:
    """The partition that Kafka's default partitioner chooses for `key`."""
    return int(murmur2(key.encode()) & 0x7FFFFFFF) % partition_count


def _build_security_options(settings: Settings) -> dict[str, str]:
    options = {"security_protocol": settings.security_protocol.upper()}
    for name in ("ssl_cafile", "ssl_certfile", "ssl_keyfile"):
        if path := getattr(settings, name):
            if not path.is_file():
                raise ConfigurationError(f"{name}: there is no file {path}")
            options[name] = str(path)
    if settings.security_protocol.startswith("sasl"):
        if not (settings.sasl_username and settings.sasl_password):
            raise ConfigurationError(
                f"security_protocol={settings.security_protocol} needs sasl_username and sasl_password"
            )
        options["sasl_mechanism"] = settings.sasl_mechanism.upper()
        options["sasl_plain_username"] = settings.sasl_username
        options["sasl_plain_password"] = settings.sasl_password.get_secret_value()
    return options


class KafkaClientFactory:
    def __init__(self, settings: Settings) -> None:
        """Raises ConfigurationError if the address, a certificate file or the credentials are missing."""
        if not settings.bootstrap:
            raise ConfigurationError("give the broker's address with --bootstrap HOST:PORT")
        self.settings = settings
        self._printable_address = settings.bootstrap.rpartition("@")[2]
        self._connection_options = {
            "bootstrap_servers": [server.strip() for server in settings.bootstrap.split(",")],
            "bootstrap_timeout_ms": _BOOTSTRAP_TIMEOUT_MS,
            "reconnect_backoff_max_ms": 1000,
            **_build_security_options(settings),
        }

    def create_admin(self) -> KafkaAdminClient:
        return KafkaAdminClient(**self._connection_options)

    def connect_admin(self) -> KafkaAdminClient:
        """For a command's first connection: raises FatalKafkaError, with a remedy, if it fails."""
        try:
            return self.create_admin()
        except (KafkaError, OSError, ValueError) as error:
            protocol = self.settings.security_protocol
            remedy = "check the address" if protocol == "plaintext" else "check the address, certificates and password"
            raise FatalKafkaError(
                f"cannot reach Kafka at {self._printable_address} by {protocol} ({type(error).__name__}): {remedy}"
            ) from error

    def create_consumer(self, **options: object) -> KafkaConsumer:
        return KafkaConsumer(**self._connection_options, **{**_CONSUMER_DEFAULTS, **options})

    def create_producer(self, **options: object) -> KafkaProducer:
        return KafkaProducer(**self._connection_options, **{**_PRODUCER_DEFAULTS, **options})


@contextlib.contextmanager
def closing[ClientT: KafkaAdminClient | KafkaConsumer | KafkaProducer](client: ClientT) -> Iterator[ClientT]:
    """Like contextlib.closing, but does not wait for an unavailable broker."""
    try:
        yield client
    finally:
        with contextlib.suppress(KafkaError):
            if isinstance(client, KafkaProducer):
                client.close(timeout=0)
            elif isinstance(client, KafkaConsumer):
                client.close(timeout_ms=2000)
            else:
                client.close()

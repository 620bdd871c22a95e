"""Real Apache Kafka brokers on loopback, from Maven Central's jars."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from tests.support.processes import Process, find_free_port, wait_until

VERSION = "4.1.2"  # as in docker-compose.yml
SUPERUSER = "worker"
RESTRICTED_USER = "restricted"  # has only the ACLs that a test grants
PASSWORD = "k4fka-s3cret"

_CLUSTER_ID = "dHJhY2tidXMtdGVzdHMtMQ"
_POM = """<project><modelVersion>4.0.0</modelVersion><groupId>t</groupId><artifactId>t</artifactId><version>1</version>
<dependencies><dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
<version>{version}</version></dependency></dependencies></project>"""


def get_skip_reason():
    missing_tools = [tool for tool in ("java", "mvn", "openssl") if not shutil.which(tool)]
    return f"a real broker needs {' and '.join(missing_tools)} on PATH" if missing_tools else None


def download_jars(version):
    """Returns the cache directory that holds the jars of this Kafka version."""
    jar_directory = user_cache_path("trackbus") / f"kafka-{version}"
    if not jar_directory.exists():
        jar_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=jar_directory.parent) as temporary_directory:
            (Path(temporary_directory) / "pom.xml").write_text(_POM.format(version=version))
            command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=libs"]
            subprocess.run(command, cwd=temporary_directory, check=True)
            if not jar_directory.exists():
                (Path(temporary_directory) / "libs").rename(jar_directory)
    return jar_directory


class KafkaServer:
    """One broker and controller, with an authorizer.

    `address` is a plaintext listener whose clients are superusers. `sasl_ssl_address` takes TLS, signed by
    `certificate_path`, and SASL/PLAIN as SUPERUSER or RESTRICTED_USER.

    Args:
        directory: Receives the configuration, the log and the data.
        version: The Kafka release.
        node_id: This node's index in `controller_ports`.
        controller_ports: The ports of all controllers of the cluster. Default: this node is the only one.
        properties: Broker settings that override the defaults.
    """

    def __init__(self, directory, version=VERSION, node_id=0, controller_ports=None, properties=None):
        self._directory = Path(directory)
        self._port = find_free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.sasl_ssl_address = f"127.0.0.1:{find_free_port()}"
        self.certificate_path = self._directory / "certificate.pem"
        self._write_keystore()

        properties = self._build_properties(node_id, controller_ports or [find_free_port()]) | (properties or {})
        self._properties_path = self._directory / "server.properties"
        self._properties_path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        class_path = f"{download_jars(version)}/*:{self._directory}"
        self._java_command = ["java", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", class_path]
        format_arguments = ["kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", self._properties_path]
        subprocess.run([*self._java_command, *format_arguments], check=True, capture_output=True)

    def _write_keystore(self):
        command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=localhost"
        command += " -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(command.split(), cwd=self._directory, check=True, capture_output=True)
        private_key = (self._directory / "key.pem").read_text()
        (self._directory / "keystore.pem").write_text(private_key + self.certificate_path.read_text())

    def _build_properties(self, node_id, controller_ports):
        replica_count = len(controller_ports)
        listeners = f"PLAINTEXT://{self.address},SASL_SSL://{self.sasl_ssl_address}"
        users = " ".join(f'user_{user}="{PASSWORD}"' for user in (SUPERUSER, RESTRICTED_USER))
        return {
            "process.roles": "broker,controller",
            "node.id": node_id,
            "controller.quorum.voters": ",".join(f"{n}@127.0.0.1:{port}" for n, port in enumerate(controller_ports)),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://127.0.0.1:{controller_ports[node_id]}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            "log.dirs": self._directory / "data",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self._directory / "keystore.pem",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
            ),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{SUPERUSER}",
            "offsets.topic.replication.factor": replica_count,
            "offsets.topic.num.partitions": 2,
            "transaction.state.log.replication.factor": replica_count,
            "transaction.state.log.min.isr": max(1, replica_count - 1),
            "transaction.state.log.num.partitions": 2,
            "group.initial.rebalance.delay.ms": 0,
            "log.retention.check.interval.ms": 1000,
            "log.initial.task.delay.ms": 0,
            "log.segment.delete.delay.ms": 1000,
            "log.cleaner.backoff.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 4 << 20,  # the cleaner clears this buffer for every partition
        }

    def start(self):
        command = [*self._java_command, "kafka.Kafka", self._properties_path]
        self.process = Process(command, self._directory / "kafka.log")

    def wait_until_listening(self):
        wait_until(self._is_listening, 180, lambda: self.process.log)

    def restart(self):
        """Kills the broker with SIGKILL if it runs, and starts it on the same data."""
        self.process.kill()
        self.start()
        self.wait_until_listening()

    def get_topic_bytes(self, topic):
        return sum(path.stat().st_size for path in self._directory.glob(f"data/{topic}-*/*.log"))

    def find_segment_files(self, topic_prefix, content):
        """Returns the segment files of topics with this prefix that contain the bytes `content`, deleted ones too."""
        paths = []
        for path in self._directory.glob(f"data/{topic_prefix}*/*.log*"):
            try:
                if content in path.read_bytes():
                    paths.append(path)
            except FileNotFoundError:  # renamed or removed since the directory was listed
                return self.find_segment_files(topic_prefix, content)
        return paths

    def _is_listening(self):
        assert self.process.is_running, self.process.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def __enter__(self):
        self.start()
        try:
            self.wait_until_listening()
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()


class KafkaCluster(contextlib.ExitStack):
    """`broker_count` nodes that replicate the internal topics among them. `servers` is indexed by node ID."""

    def __init__(self, directory, broker_count, version=VERSION):
        super().__init__()
        controller_ports = [find_free_port() for _ in range(broker_count)]
        self.servers = []
        for node_id in range(broker_count):
            node_directory = Path(directory) / f"broker-{node_id}"
            node_directory.mkdir(parents=True)
            self.servers.append(KafkaServer(node_directory, version, node_id, controller_ports))

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for server in self.servers:  # none listens until a quorum of controllers runs
                server.start()
                stack.push(server)
            for server in self.servers:
                server.wait_until_listening()
            self.push(stack.pop_all())
        return self

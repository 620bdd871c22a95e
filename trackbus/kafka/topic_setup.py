"""Creating the topics, and bringing existing ones to the settings that safety needs."""

import time
from collections.abc import Collection

from kafka.admin import ConfigResource
from kafka.errors import (
    InvalidConfigurationError,
    KafkaTimeoutError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    for_code,
)

from trackbus.kafka.access import AccessRequirements, find_missing_acls, get_combined_requirements
from trackbus.kafka.clients import FatalKafkaError
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_configs import (
    ConfigChange,
    TopicConfig,
    TopicConfigs,
    get_retention_setting,
    plan_config_changes,
)
from trackbus.topology import STAGES, TOPICS

_POLICY_ERRORS = (PolicyViolationError, InvalidConfigurationError)
_DESCRIBE_ATTEMPT_COUNT = 100  # a new topic reaches the brokers one by one, and a request can go to any of them
_DESCRIBE_INTERVAL_SECONDS = 0.2
_MAX_REPORTED_PROBLEMS = 3


def prepare_topics(topics: TopicAdmin, requirements: AccessRequirements) -> TopicConfigs:
    """Creates and configures every topic that the user may. Returns their settings.

    Raises:
        FatalKafkaError: An ACL is missing, or a required topic is missing or has an unsafe setting that cannot be set.
    """
    if missing_acls := find_missing_acls(topics, requirements):
        raise FatalKafkaError(f"the Kafka user lacks ACLs: grant {'; '.join(missing_acls)}")
    create_topics(topics, requirements.topics)
    configs = fetch_topic_configs(topics, requirements.topics)
    problems = []
    for name, config in configs.items():
        topic_problems = apply_topic_config(topics, name, config)
        if name in requirements.topics:
            problems += topic_problems
    if problems:
        raise FatalKafkaError(_summarize_problems(problems))
    return configs


def check_cluster(topics: TopicAdmin) -> tuple[list[str], str | None]:
    """Changes nothing. Returns what `prepare_topics` would refuse for any process, and a warning about deletion."""
    topics.refresh_metadata()
    topics.check_partition_counts()
    requirements = get_combined_requirements(topics)
    missing_acls = find_missing_acls(topics, requirements)
    problems = [f"grant {acl}" for acl in missing_acls]
    if not missing_acls:
        for name in sorted(requirements.topics - topics.partitions.keys()):
            request = _CreateRequest(topics, name, partition_count=1, replica_count=1)
            if isinstance(request.send(configs={}, validate_only=True), TopicAuthorizationFailedError):
                problems.append(f"the topic {topics.prefix}{name} does not exist: create it, or grant Create on it")
    configs = fetch_topic_configs(topics)
    for name, config in configs.items():
        problems += apply_topic_config(topics, name, config, validate_only=True)
    return problems, describe_delayed_deletion(topics, configs)


def _summarize_problems(problems: list[str]) -> str:
    summary = "; ".join(problems[:_MAX_REPORTED_PROBLEMS])
    if len(problems) > _MAX_REPORTED_PROBLEMS:
        summary += f"; and {len(problems) - _MAX_REPORTED_PROBLEMS} more, which `trackbus doctor` lists"
    return summary


def create_topics(topics: TopicAdmin, required_names: Collection[str]) -> None:
    """Creates the missing topics. It skips one that the user may not create, unless it is in `required_names`."""
    topics.refresh_metadata()
    topics.check_partition_counts()
    default_count = topics.clients.settings.partitions
    event_topics = {name: spec.partition_count or default_count for name, spec in TOPICS.items()}
    _create_missing_topics(topics, event_topics, required_names)
    state_topics = {
        topics.get_state_topic(role): topics.partitions[STAGES[role].input_topic]
        for role in STAGES
        if STAGES[role].input_topic in topics.partitions
    }
    _create_missing_topics(topics, state_topics, required_names)


def _create_missing_topics(
    topics: TopicAdmin, partition_counts: dict[str, int], required_names: Collection[str]
) -> None:
    missing_names = [name for name in partition_counts if name not in topics.partitions]
    if not missing_names:
        return
    settings = topics.clients.settings
    replica_count = settings.replication or min(3, len(topics.admin.describe_cluster()["brokers"]))
    existing_names = list(topics.partitions)
    created_names = []
    for name in missing_names:
        request = _CreateRequest(topics, name, partition_counts[name], replica_count)
        error = request.create_topic(plan_config_changes(name, TopicConfig(), settings))
        if error is None or isinstance(error, TopicAlreadyExistsError):
            created_names.append(name)
        elif not isinstance(error, TopicAuthorizationFailedError):
            raise FatalKafkaError(f"cannot create the topic {topics.prefix}{name}: {error}")
        elif name in required_names:
            raise FatalKafkaError(
                f"the topic {topics.prefix}{name} does not exist or is hidden from this user: "
                f"create it with {partition_counts[name]} partitions, or grant Create and Describe on it"
            )
    topics.admin.wait_for_topics([topics.prefix + name for name in created_names], timeout_ms=20_000)
    for _ in range(_DESCRIBE_ATTEMPT_COUNT):
        topics.refresh_metadata()
        if topics.partitions.keys() >= {*existing_names, *created_names}:
            return
        time.sleep(_DESCRIBE_INTERVAL_SECONDS)
    raise KafkaTimeoutError(f"the new topics with the prefix {topics.prefix!r} have not reached every broker")


class _CreateRequest:
    def __init__(self, topics: TopicAdmin, name: str, partition_count: int, replica_count: int) -> None:
        self._admin = topics.admin
        self._topic = topics.prefix + name
        self._layout = {"num_partitions": partition_count, "replication_factor": replica_count}
        self._base_configs = {"min.insync.replicas": str(max(1, replica_count - 1))}

    def create_topic(self, changes: list[ConfigChange]) -> Exception | None:
        """Asks for the preferred settings, and then for the best that the cluster's policy accepts."""
        error = self.send({change.key: change.candidates[0] for change in changes}, validate_only=False)
        if not isinstance(error, _POLICY_ERRORS):
            return error
        configs: dict[str, str] = {}
        for change in changes:
            for value in change.candidates:
                if self.send(configs | {change.key: value}, validate_only=True) is None:
                    configs[change.key] = value
                    break
        return self.send(configs, validate_only=False)

    def send(self, configs: dict[str, str], validate_only: bool) -> Exception | None:
        request = {self._topic: {**self._layout, "configs": self._base_configs | configs}}
        (result,) = self._admin.create_topics(request, validate_only=validate_only, raise_errors=False)["topics"]
        return for_code(result["error_code"])(result.get("error_message")) if result["error_code"] else None


def fetch_topic_configs(topics: TopicAdmin, required_names: Collection[str] = ()) -> dict[str, TopicConfig]:
    """Returns the settings of every topic that the user may read them of. Waits for those of `required_names`."""
    resources = [ConfigResource("topic", topics.prefix + name) for name in {*topics.partitions, *required_names}]
    for _ in range(_DESCRIBE_ATTEMPT_COUNT):
        # kafka-python reports a denied or unknown topic as one without settings.
        results = topics.admin.describe_configs(resources, config_filter="all")["topic"] if resources else {}
        configs = {
            topic.removeprefix(topics.prefix): TopicConfig(
                values={key: entry["value"] for key, entry in entries.items()},
                topic_level_keys={key for key, entry in entries.items() if "TOPIC" in entry["config_source"]},
            )
            for topic, entries in results.items()
            if entries
        }
        if not (unknown_names := set(required_names) - configs.keys()):
            return configs
        time.sleep(_DESCRIBE_INTERVAL_SECONDS)
    raise KafkaTimeoutError(f"no settings were returned for the topic {topics.prefix}{min(unknown_names)}")


def alter_topic_config(topics: TopicAdmin, name: str, key: str, value: str, validate_only: bool = False) -> str | None:
    """Returns the broker's error, if there is one."""
    resource = ConfigResource("topic", topics.prefix + name, {key: value})
    results = topics.admin.alter_configs([resource], validate_only, raise_on_unknown=False, incremental=True)
    result = results["topic"][resource.name]
    return None if result == "OK" else str(result)


def apply_topic_config(topics: TopicAdmin, name: str, config: TopicConfig, validate_only: bool = False) -> list[str]:
    """Makes the planned changes, in `config` too. Returns each unsafe setting that remains, with its remedy."""
    problems = []
    for change in plan_config_changes(name, config, topics.clients.settings):
        error = None
        for value in change.candidates:
            error = alter_topic_config(topics, name, change.key, value, validate_only)
            if error is None:
                config.values[change.key] = value
            if error is None or TopicAuthorizationFailedError.__name__ in error:
                break
        if error is None or not change.is_required:
            continue
        unsafe_value = f"{topics.prefix}{name} has {change.key}={config.values[change.key]}"
        remedy = f"set {change.key}={change.candidates[0]} on it"
        if TopicAuthorizationFailedError.__name__ in error:
            closest = " (or the closest value that the cluster allows)" if change.is_negotiable else ""
            problems.append(f"{unsafe_value}: {remedy}{closest}, or grant AlterConfigs")
        elif not change.is_negotiable:
            problems.append(f"{unsafe_value}: {remedy}, which the broker refused with {error}")
    return problems


def describe_delayed_deletion(topics: TopicAdmin, configs: TopicConfigs) -> str | None:
    """Returns a warning if the cluster's limits keep images or embeddings for longer than twice their retention."""
    retention_seconds = topics.clients.settings.pixel_retention
    delays = []
    for name, config in configs.items():
        if get_retention_setting(name) != "pixel_retention":
            continue
        if name in TOPICS:
            retention_seconds = max(retention_seconds, config.get_seconds("retention.ms"))
        keys = ["segment.ms"] if name in TOPICS else ["segment.ms", "max.compaction.lag.ms"]
        delays += [(config.get_seconds(key), name, key) for key in keys]
    if not delays or max(delays)[0] <= retention_seconds:
        return None
    seconds, name, key = max(delays)
    return (
        f"{topics.prefix}{name} has {key}={configs[name].values[key]}, "
        f"so the broker can keep images and embeddings for {seconds:,.0f} s beyond their retention"
    )

"""The ACLs that each process needs, and which of them the user lacks."""

from dataclasses import dataclass

from kafka.errors import GroupAuthorizationFailedError, TopicAuthorizationFailedError

from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.topology import DEAD_LETTER_TOPIC, PRODUCER_ROUTES, ROLES, STAGES, TOPICS, Routes


@dataclass(frozen=True)
class AccessRequirements:
    read_topics: frozenset[str] = frozenset()
    write_topics: frozenset[str] = frozenset()
    group_roles: tuple[str, ...] = ()  # the roles whose consumer groups it describes
    described_topics: frozenset[str] = frozenset()  # so that it sees those groups' offsets

    @property
    def topics(self) -> frozenset[str]:
        """The topics whose settings it depends on."""
        return self.read_topics | self.write_topics


def _get_route_topics(routes: Routes) -> frozenset[str]:
    return frozenset([routes.default_topic, *routes.topic_by_type.values()])


def _is_writable(topics: TopicAdmin, name: str) -> bool:
    requirements = AccessRequirements(write_topics=frozenset([name]))
    return name in topics.partitions and not find_missing_acls(topics, requirements)


def get_worker_requirements(topics: TopicAdmin, role: str) -> AccessRequirements:
    """An optional output is among the `write_topics` only if it exists and this user may write it."""
    output_topics = frozenset(
        name
        for name in _get_route_topics(STAGES[role].routes)
        if not TOPICS[name].is_optional or _is_writable(topics, name)
    )
    state_topic = topics.get_state_topic(role)
    group_roles = ROLES if role == ROLES[0] else (role,)  # the first stage reads the others' frame rate limits
    return AccessRequirements(
        read_topics=frozenset([STAGES[role].input_topic, state_topic]),
        write_topics=output_topics | {DEAD_LETTER_TOPIC, state_topic},
        group_roles=group_roles,
        described_topics=frozenset(STAGES[group_role].input_topic for group_role in group_roles),
    )


def get_producer_requirements(topics: TopicAdmin, is_verifying: bool) -> AccessRequirements:
    """`is_verifying` says that it follows files through the stages, and resends what expires."""
    write_topics = _get_route_topics(PRODUCER_ROUTES)
    if not is_verifying:
        return AccessRequirements(write_topics=write_topics)
    input_topics = frozenset(STAGES[role].input_topic for role in ROLES)
    return AccessRequirements(
        input_topics | set(map(topics.get_state_topic, ROLES)), write_topics | input_topics, ROLES
    )


def get_combined_requirements(topics: TopicAdmin) -> AccessRequirements:
    """For one user that runs every process."""
    requirements = [get_worker_requirements(topics, role) for role in ROLES]
    requirements.append(get_producer_requirements(topics, is_verifying=True))
    return AccessRequirements(
        read_topics=frozenset(name for entry in requirements for name in entry.read_topics),
        write_topics=frozenset(name for entry in requirements for name in entry.write_topics),
        group_roles=ROLES,
    )


def find_missing_acls(topics: TopicAdmin, requirements: AccessRequirements) -> list[str]:
    """Returns descriptions such as "Write on topic frames".

    Kafka has no query for Read on a group that does not exist yet, or for a transactional ID.
    """
    names = sorted(requirements.topics | requirements.described_topics)
    descriptions = {topic["name"]: topic for topic in topics.admin.describe_topics([topics.prefix + n for n in names])}
    missing_acls = []
    for name in names:
        description = descriptions[topics.prefix + name]
        is_hidden = description["error_code"] == TopicAuthorizationFailedError.errno
        granted = [] if is_hidden else description.get("authorized_operations")
        if granted is None:
            continue  # the broker does not report them
        operations = {
            "Describe": is_hidden and name not in requirements.topics,
            "Read": name in requirements.read_topics and "READ" not in granted,
            "Write": name in requirements.write_topics and "WRITE" not in granted,
            "DescribeConfigs": name in requirements.topics and "DESCRIBE_CONFIGS" not in granted,
        }
        if missing_operations := [operation for operation, is_missing in operations.items() if is_missing]:
            missing_acls.append(f"{', '.join(missing_operations)} on topic {topics.prefix}{name}")
    for role in requirements.group_roles:
        try:
            topics.fetch_commits(role)
        except GroupAuthorizationFailedError:
            missing_acls.append(f"Describe on group {topics.get_group_id(role)}")
    return missing_acls

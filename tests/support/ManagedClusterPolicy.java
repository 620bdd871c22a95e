import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.AlterConfigPolicy;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** A broker plugin that limits topic settings as managed clusters do. */
public class ManagedClusterPolicy implements CreateTopicPolicy, AlterConfigPolicy {
    private static void checkRange(Map<String, String> configs, String key, long min, long max) {
        if (configs.get(key) instanceof String text && (Long.parseLong(text) < min || Long.parseLong(text) > max)) {
            throw new PolicyViolationException(key + " must be from " + min + " to " + max);
        }
    }

    private static void checkConfigs(Map<String, String> configs) {
        checkRange(configs, "max.message.bytes", 0, 2_097_164);
        checkRange(configs, "segment.ms", 14_400_000, Long.MAX_VALUE);
        checkRange(configs, "max.compaction.lag.ms", 21_600_000, Long.MAX_VALUE);
    }

    public void validate(CreateTopicPolicy.RequestMetadata request) {
        checkConfigs(request.configs());
    }

    public void validate(AlterConfigPolicy.RequestMetadata request) {
        checkConfigs(request.configs());
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}

"""The Kafka runner."""

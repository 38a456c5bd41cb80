"""Kafka: names, provisioning, producing, reading and offsets."""

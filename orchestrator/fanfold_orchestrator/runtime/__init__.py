"""The orchestrator as a process: reads Kafka, commits batches, and publishes."""

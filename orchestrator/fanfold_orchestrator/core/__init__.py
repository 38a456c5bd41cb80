"""Run state, and the rules that change it. Nothing here reads a database, Kafka or a clock."""

"""The long-running processes: supervised workers, the orchestrator, and both together for local work."""

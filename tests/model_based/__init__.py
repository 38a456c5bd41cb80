"""Random workflows, outcomes, commands and network faults, put through the orchestrator's decisions and store."""

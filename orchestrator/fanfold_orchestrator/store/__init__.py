"""Where run state is kept. All the orchestrator's SQL is here."""

"""The worker, the handler registry and context, effects and model calls."""

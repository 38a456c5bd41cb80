"""Declaring workflows, and compiling them to what the orchestrator and the workers need."""

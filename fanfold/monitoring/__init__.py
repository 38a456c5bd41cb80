"""Metrics for Prometheus and for OTLP, from the same figures as the client's `stats`."""

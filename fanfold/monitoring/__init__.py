"""Metrics for Prometheus and for OTLP, from the figures that `fanfold stats` prints."""

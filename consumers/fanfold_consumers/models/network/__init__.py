"""Carries requests to servers. Nothing in here knows about steps or models."""

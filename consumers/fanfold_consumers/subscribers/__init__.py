"""Subscribers: records become deliveries, and handlers may emit, trigger and signal."""

"""Checks an installation, and gives the remedy for whatever is wrong."""

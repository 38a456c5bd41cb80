"""Runs one transaction against any store: load, apply the rules, dispatch, save."""

"""Faults under load on servers of its own, and a checker that does not take Fanfold's word.

See docs/explanation/chaos.md.
"""

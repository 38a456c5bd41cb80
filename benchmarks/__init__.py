"""Benchmarks. `python -m benchmarks.compare` runs Fanfold beside its peers."""

"""Fanfold as it is deployed: on secured servers, behind a pooler, and from its container files."""

"""`Client` and `AsyncClient`, and the operations that they, the CLI and the HTTP API share."""

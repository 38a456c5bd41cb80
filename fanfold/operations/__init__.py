"""What can be done to runs, letters and consumers. `Client`, `AsyncClient` and the CLI are faces on these."""

"""The console and the HTTP API: two more faces on the client's operations and queries."""

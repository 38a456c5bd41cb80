"""The web console: pages and forms over the client's operations and queries. It also serves the HTTP API."""

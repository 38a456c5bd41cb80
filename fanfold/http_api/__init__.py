"""The HTTP API, and the access rules that it shares with the console."""

"""Every contract: envelopes, headers, commands, the graph spec, stored values and SQL migrations."""

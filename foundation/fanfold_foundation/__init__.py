"""Settings, logging, telemetry, Postgres connections, migrations and stored values."""

"""The one writer of run state: a pure core, the engine that runs it on a store, recovery, and the service."""

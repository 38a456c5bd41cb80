"""Random apps that are edited while they run, with real handlers, the real ledger, and old and new workers."""

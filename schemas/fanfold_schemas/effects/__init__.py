"""The state machine of effects, with no I/O. Workers, the orchestrator and `simulate` all use this one.

`states` holds the transition table, `rows` the data, and `rules` and `verdicts` the functions that take a row of the
ledger and return its next version. A ledger saves that only if the row has not changed since it was read.
"""

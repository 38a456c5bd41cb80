"""Tells a new effect from an old one that an edit has given another name, node or key.

The ledger inserts a claim at once unless other code, or another generation, has made effects in its tree of runs.
Otherwise `check` first gathers the earlier effects that the call might repeat: `survey` sorts them by what has become
of their items, `suspicion` has the rules, and `suspects` compares arguments and items.
"""

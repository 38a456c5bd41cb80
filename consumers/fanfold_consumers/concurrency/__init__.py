"""The event loop, threads, group commit, and the bridge between sync and async code."""

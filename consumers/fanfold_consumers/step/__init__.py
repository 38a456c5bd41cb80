"""One running step, as effects and model calls see it, and the loop, threads and resources under it."""

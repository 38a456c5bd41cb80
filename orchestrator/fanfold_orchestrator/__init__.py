"""The one writer of run state: pure decisions, the store that they are loaded from and saved to, and the loop."""

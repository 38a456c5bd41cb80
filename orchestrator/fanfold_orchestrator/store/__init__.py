"""All SQL that writes run state."""

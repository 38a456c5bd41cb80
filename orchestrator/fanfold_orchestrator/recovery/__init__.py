"""Background work: timers, lost steps, schedules, retention and DLQ offsets."""

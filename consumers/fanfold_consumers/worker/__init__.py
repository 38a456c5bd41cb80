"""The worker process: reads work, claims it, schedules the calls, and sends their results."""

"""One stretch for which a worker is a member of one group."""

import time
from dataclasses import dataclass, field


@dataclass(eq=False)
class Turn:
    began_at: float = field(default_factory=time.monotonic)
    active_at: float | None = None
    """When it last got partitions or records."""
    has_read: bool = False
    is_over: bool = False
    """Set it to have the reader leave."""

    def note_assignment(self) -> None:
        self.active_at, self.has_read = time.monotonic(), False

    def note_records(self) -> None:
        self.active_at, self.has_read = time.monotonic(), True

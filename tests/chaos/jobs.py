"""What each run is asked to do. The workflows do it, and the checker knows from this what must come of it."""

import zlib

from pydantic import BaseModel

SLOTS = {"bulk": 48, "outward": 24}
"""Of each wide consumer, in one worker."""


class Job(BaseModel):
    name: str
    size: int
    fails: bool
    """At its very end, so that its charges are refunded."""

    @property
    def documents(self):
        return [f"{self.name}-d{n}" for n in range(self.size)]

    @property
    def orders(self):
        return [f"{self.name}-o{n}" for n in range(self.size // 12)]

    @property
    def parcels(self):
        return [f"{self.name}-p{n}" for n in range(max(1, self.size // 100))]

    @property
    def items(self):
        return 2 * len(self.documents) + 3 * len(self.orders) + len(self.parcels)


def is_among(percent, trait, subject):
    return zlib.crc32(f"{trait} {subject}".encode()) % 1000 < 10 * percent


def is_rejected(document):
    return is_among(0.5, "rejected", document)


def measure_of(document):
    return str(zlib.adler32(document.encode()))


def approval_of(run_id):
    return f"approved {run_id}"

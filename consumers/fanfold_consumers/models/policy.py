"""How the calls of one client are treated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fanfold_consumers.models.prices import Price
from fanfold_consumers.ports.quotas import Quota


@dataclass(frozen=True, slots=True)
class CallPolicy:
    quota: Quota | None = None
    prices: Mapping[str, Price] = field(default_factory=dict)
    max_wait: float | None = None
    """Seconds after which a refusal is the handler's to deal with. With None, Fanfold waits or blocks the run."""
    record: bool = True


USUAL_POLICY = CallPolicy()

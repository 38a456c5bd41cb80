"""The names of a namespace's topics and groups."""

ORCHESTRATOR = "orchestrator"
"""The orchestrator's name as a consumer."""


class Names:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.triggers = f"{namespace}.triggers"
        self.signals = f"{namespace}.signals"
        self.commands = f"{namespace}.commands"
        self.results = f"{namespace}.results"
        self.inbox = (self.triggers, self.signals, self.commands, self.results)
        """All that the orchestrator reads."""
        self.starts = (self.triggers, self.commands)
        """Those on which a run or a child run can be started."""

    def work(self, consumer: str) -> str:
        return f"{self.namespace}.work.{consumer}"

    def dlq(self, consumer: str) -> str:
        return f"{self.namespace}.dlq.{consumer}"

    def events(self, workflow: str) -> str:
        return f"{self.namespace}.events.{workflow}"

    def for_command(self, kind: str) -> str:
        return {"trigger": self.triggers, "signal": self.signals}.get(kind, self.commands)

    def group(self, consumer: str) -> str:
        return f"{self.namespace}.{consumer}"

    def subscription_group(self, subscription: str) -> str:
        return f"{self.namespace}.subscription.{subscription}"

    def triage_group(self, consumer: str) -> str:
        """Has no members. Its offset stays at the consumer's oldest open letter."""
        return f"{self.namespace}.triage.{consumer}"

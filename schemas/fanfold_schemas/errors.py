"""The errors that Fanfold shows to people. Each message names the cause and the remedy."""


class FanfoldError(Exception):
    """Base of every error that Fanfold raises on purpose."""


class WorkflowError(FanfoldError):
    """A workflow's declaration cannot be run."""


class NotFound(FanfoldError):
    """No such run, workflow, consumer, letter or effect."""


class Refused(FanfoldError):
    """A command or a value was understood, and cannot be accepted."""


class Unavailable(FanfoldError):
    """Kafka, Postgres or the orchestrator did not answer."""

"""The errors that Fanfold shows to people. Each message names the cause and the remedy."""


class FanfoldError(Exception):
    """Base of every error that Fanfold raises on purpose."""

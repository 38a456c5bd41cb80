"""Calls a handler: fills its parameters, and turns what it returns into outcomes. It needs no servers."""

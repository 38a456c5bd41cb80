"""Words causes and remedies for each interface: the command line, the Python client, the console and the HTTP API.

Nothing below this package names a command or an option, and nothing in it does any I/O.
"""

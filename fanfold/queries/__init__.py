"""What can be looked at. Each query takes a Postgres session and returns frozen dataclasses that serialise to JSON.

Lists are paged by key: pass the last row's id as `after`.
"""

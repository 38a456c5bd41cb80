"""One running call of a handler, and the services and resources that it may use."""

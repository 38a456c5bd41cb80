"""Subscribers: each record of a subscribed topic starts a run of one node, called a delivery."""

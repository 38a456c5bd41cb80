"""What a handler receives: its context, a fan-out's outputs, and a subscriber's event."""

"""What happens next. These functions change a `World` in memory; the only thing they read is immutable values."""

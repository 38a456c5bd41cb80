"""What a handler sends when its step succeeds: `ctx.emit`, `ctx.trigger` and `ctx.signal`."""

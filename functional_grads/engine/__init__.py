"""The one driver: it takes a call through its routes, in chunks that fit the memory."""

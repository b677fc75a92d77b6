"""Results on disk. `docs/stores.md` describes the format, which every later release must read."""

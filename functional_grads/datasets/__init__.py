"""A transform over many batches: their results merged, across ranks, and stored on disk."""

"""The Gram matrix: rows are held until they have met those that they are multiplied with."""

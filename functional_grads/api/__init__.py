"""One file for each public transform: its arguments, its reference and its choice of route."""

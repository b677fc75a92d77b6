"""Random draws that are the same in every chunk, pass and route of one call."""

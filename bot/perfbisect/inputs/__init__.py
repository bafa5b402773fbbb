"""Turns text into a request: versions, pasted commands and bug reports, as people write them."""

"""Commands as people paste them, from any shell. Nothing here is ever run."""

"""One launch in, metrics out."""

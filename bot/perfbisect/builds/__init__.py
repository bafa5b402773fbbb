"""Where a build comes from, what it is keyed by, and where it is kept."""

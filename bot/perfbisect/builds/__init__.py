"""Builds: where one comes from, compiled or published, what it is keyed by, and where it is kept."""

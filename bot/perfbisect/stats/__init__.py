"""Launches in, decisions out. No git, process, clock, file or random number."""

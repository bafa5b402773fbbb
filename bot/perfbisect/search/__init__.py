"""Rounds in, decisions out. Nothing here uses git, a process, a clock, a file or a random number."""

"""Builds variants, launches them in rounds, and stores what came of it."""

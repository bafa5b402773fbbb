"""The database of runs, builds, rounds and launches, from which a run goes on."""

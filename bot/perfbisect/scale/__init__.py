"""One speed for each commit, whenever it was measured."""

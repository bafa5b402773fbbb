"""The model that a workload runs: the user's file, a download, or one with random weights."""

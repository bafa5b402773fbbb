"""The model that a workload runs."""

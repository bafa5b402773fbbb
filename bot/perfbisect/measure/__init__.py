"""Workloads run on builds: rounds, replay from the journal, and the choice of probes."""

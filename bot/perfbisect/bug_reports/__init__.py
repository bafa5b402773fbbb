"""A stranger's bug report, read by rules."""

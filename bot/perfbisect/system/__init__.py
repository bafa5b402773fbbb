"""Processes, locks and files: the only package that knows the operating system."""

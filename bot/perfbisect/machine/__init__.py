"""This machine: its GPUs, targets and compilers, and what can go wrong with them."""

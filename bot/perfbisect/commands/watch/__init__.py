"""perfbisect watch: one pass over what is new on a branch."""

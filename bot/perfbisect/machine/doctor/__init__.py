"""What `perfbisect doctor` looks at. No check changes anything."""

"""One run: reproduce, search, confirm, explain."""

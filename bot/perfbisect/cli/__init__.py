"""Arguments, commands and the progress display."""

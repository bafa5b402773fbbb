"""config.toml: its tables, and how the file is found and read."""

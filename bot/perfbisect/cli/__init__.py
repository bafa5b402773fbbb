"""The command line. A bisect goes from `main` through `delivery`, which shows it with `progress`."""

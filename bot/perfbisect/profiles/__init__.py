"""Where the time of one launch goes, by kernel or function."""

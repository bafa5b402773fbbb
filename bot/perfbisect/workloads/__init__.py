"""Launch a benchmark on a build, and read its figures."""

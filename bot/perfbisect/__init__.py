"""Find the commit that changed a benchmark. The command line is the API; no module here is."""

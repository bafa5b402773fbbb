"""How each kind of project is built, and which workload it gets."""

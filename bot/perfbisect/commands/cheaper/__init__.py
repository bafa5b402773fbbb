"""A search whose launches are long runs on a cheaper workload, and the user's own checks its answer."""

"""GPUs, one module per vendor."""

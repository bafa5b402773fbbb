"""The proxy of `perfbisect record`, and the file that it writes."""

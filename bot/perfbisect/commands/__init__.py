"""A request in, a result out."""

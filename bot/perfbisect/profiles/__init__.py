"""Profiles: where the time of one launch goes, by kernel or function, and where it moved between builds."""

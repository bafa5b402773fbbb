"""Published binaries: where they are, which suits a machine, and how one gets into a folder."""

"""The machine: processes, devices, models, the build store and the journal."""

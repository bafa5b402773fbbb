"""Every build outcome, launch and decision, so that a run can be replayed."""

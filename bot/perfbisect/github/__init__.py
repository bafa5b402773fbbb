"""Posting to an issue, and the steps of the bot's workflow."""

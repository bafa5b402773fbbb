"""Everything that happens on GitHub: posting results, the bot's jobs, and setting the bot up."""

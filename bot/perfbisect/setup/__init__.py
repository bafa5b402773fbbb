"""perfbisect init: the files that the bot needs in a repository, and the settings that it needs there."""

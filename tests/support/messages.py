"""Checks the facts that a message gives, however it is worded."""


def gives(text, facts):
    """Return whether the text holds a fact, or each of a tuple of them in any order."""
    if isinstance(facts, str):
        return facts in text
    return all(fact in text for fact in facts)


def one_gives(texts, facts):
    """Return whether one of several lines or notices holds all of the facts."""
    return any(gives(text, facts) for text in texts)


def flat(text):
    """Return a report's text as one line, wherever the terminal wrapped it."""
    return " ".join(text.split())

"""From "which commit" to "what do I do". Every answer is a measurement."""

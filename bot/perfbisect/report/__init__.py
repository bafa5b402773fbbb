"""Turn a result into a document, and render that as terminal text, Markdown or HTML."""

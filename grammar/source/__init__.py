"""From text to a syntax tree: preprocessing, tokens and parsing."""

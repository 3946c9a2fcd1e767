"""The driver of rewrite rules, and the analyses that their conditions ask."""

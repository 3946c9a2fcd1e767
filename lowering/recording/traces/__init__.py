"""Reads a trace, and follows it through memory."""

"""The nxpu command."""

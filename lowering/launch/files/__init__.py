"""Users' files as text, tables and named arrays."""

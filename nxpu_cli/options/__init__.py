"""Click options that commands share. Importable without NumPy, for `--help`."""

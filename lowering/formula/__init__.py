"""Formulas: what each buffer holds, as an expression over index variables, and their algebra."""

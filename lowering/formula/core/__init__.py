"""Terms, and the constructors that keep each one in normal form."""

"""Constants that a kernel decodes from bytes, kept in their smallest exact form."""

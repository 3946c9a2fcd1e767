"""One whole compile, shared by the commands and the Python API. Nothing here prints."""

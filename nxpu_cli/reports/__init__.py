"""What nxpu tells of a kernel, a compile or a model: as text, JSON or a page."""

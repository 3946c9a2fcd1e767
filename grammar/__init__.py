"""The WGSL front end: text in, typed module out. Internal."""

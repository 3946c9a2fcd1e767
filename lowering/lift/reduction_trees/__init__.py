"""Trees, butterflies and scans among the lanes of a workgroup."""

"""From the trace of a WebGPU program to a manifest: replay it, compare its runs, write it."""

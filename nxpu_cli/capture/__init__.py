"""From a running WebGPU program to a manifest: record, replay, compare the runs, write."""

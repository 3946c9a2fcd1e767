"""What a host program supplies: values, dispatches, buffers and weights."""

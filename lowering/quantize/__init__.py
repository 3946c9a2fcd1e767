"""Post-training quantization: a float graph in, a smaller or all-integer graph out."""

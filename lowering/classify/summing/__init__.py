"""Sums: products of matrices, convolutions, pools and prefix sums."""

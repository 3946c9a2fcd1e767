"""The normal form of sums, maxima and other reductions."""

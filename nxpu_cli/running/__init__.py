"""Finished models at work: on users' arrays, or as a plan."""

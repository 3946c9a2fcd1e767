"""Finished models at work: on users' arrays, as a plan, and in Arm's Vela."""

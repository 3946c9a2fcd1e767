"""What will run where, and why: profiles, rewrites, placement, partitions and plans."""

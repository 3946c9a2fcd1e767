"""The two recorders. They run inside the recorded program, so they import nothing of nxpu."""

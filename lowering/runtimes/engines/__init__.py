"""Backends that run a model. `attempt` starts a child process, in which `load` is called."""

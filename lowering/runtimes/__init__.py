"""Other programs that run or compile a model, each in a child process."""

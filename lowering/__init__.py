"""The compiler proper: typed module in, verified model out. Internal."""

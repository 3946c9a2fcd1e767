"""Questions about sets of index points, and changes of variables over them."""

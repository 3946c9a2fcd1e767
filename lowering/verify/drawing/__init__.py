"""The inputs on which a kernel and its model are compared."""

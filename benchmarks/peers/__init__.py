"""Scripts that make one row each, in a process of their own."""

"""Finding out in seconds whether a request can work."""

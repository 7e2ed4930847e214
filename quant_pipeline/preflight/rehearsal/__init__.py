"""Find out in seconds, before any weights are fetched, whether a request can work."""

"""Find out whether a request will work, and at what cost, before any weights are fetched."""

"""What each engine accepts, and how to run it."""

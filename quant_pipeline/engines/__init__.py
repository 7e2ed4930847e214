"""What each engine expects of a checkpoint, and how to serve with it. Nothing here needs torch."""

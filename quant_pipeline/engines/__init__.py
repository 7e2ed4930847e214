"""What each engine expects of a checkpoint, and how it is served: tables only, and no torch."""

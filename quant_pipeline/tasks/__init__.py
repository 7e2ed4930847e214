"""Task scores and answers' length, of the checkpoint against the original."""

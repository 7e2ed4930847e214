"""From weights and text to codes and scales."""

"""Score anyone's checkpoints and our releases on the same data, for `compare --with`."""

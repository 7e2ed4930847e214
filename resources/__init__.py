"""What the assets are given."""

"""Mixed precision: which groups of linear layers get the wider format."""

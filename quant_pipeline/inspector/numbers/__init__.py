"""The independent reader, and the rules that compute with the weights."""

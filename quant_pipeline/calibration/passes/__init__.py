"""The passes over a decoder layer that gather statistics and fit its linear layers."""

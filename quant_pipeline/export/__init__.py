"""Packing final codes into the layouts that engines read."""

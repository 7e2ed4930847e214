"""Repack calibrated codes into the layouts that engines read. Nothing here rounds."""

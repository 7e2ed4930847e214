"""Measure how much random damage to a checkpoint `check --source --deep` detects."""

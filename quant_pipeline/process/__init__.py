"""Helpers for child processes and for background tasks that run during a step."""

"""The Dagster assets, with their job, sensors and schedule."""

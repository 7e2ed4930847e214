"""The Dagster resources that the assets use, and the code that depends on Dagster's internals."""

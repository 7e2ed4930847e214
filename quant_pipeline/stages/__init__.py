"""The five steps as plain functions over the store."""

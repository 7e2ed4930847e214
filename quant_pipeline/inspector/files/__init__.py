"""Checks that need only headers, small files and scales. Importing them doesn't import torch."""

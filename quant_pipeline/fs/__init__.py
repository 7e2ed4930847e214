"""Locating, listing, hashing and atomically writing files, on a local disk or on S3."""

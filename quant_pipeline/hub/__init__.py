"""Naming, pinning and fetching a source model: on the hub, in a folder or on S3."""

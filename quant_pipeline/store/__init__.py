"""The store: immutable artifacts and published pointers, in a local folder or on S3."""

"""Files in a folder or on S3: finding, listing, hashing and writing them whole."""

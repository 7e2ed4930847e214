"""Rules that need only headers, small files and scales. Importing them imports no torch."""

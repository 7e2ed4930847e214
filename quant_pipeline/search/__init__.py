"""The mixed-precision search, which picks the linear layers that get a higher-precision format."""

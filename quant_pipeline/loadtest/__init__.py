"""The load test: open the export in the engines that will serve it, and measure what they say."""

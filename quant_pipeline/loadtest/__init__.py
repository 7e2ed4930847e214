"""The load test: run the export on the engines that will serve it, and judge their output."""

"""Pack calibrated codes into the layouts that engines read. The export never quantizes."""

"""Find, start and call an inference engine, including the vLLM that serves on a CPU."""

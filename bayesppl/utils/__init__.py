"""Infrastructure that knows nothing of scenarios: kernel compilation, executors, file I/O and display hooks."""

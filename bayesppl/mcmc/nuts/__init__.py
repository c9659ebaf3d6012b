"""The No-U-Turn Sampler on a `LogDensityProgram`, with warmup, mode search and jumps between modes."""

"""Selection of test events, streaming accumulators over draws, and the decision rule."""

"""Tracing of PyTensor graphs: evaluation on batches of draws, over enumerated discrete states, or onto a tape."""

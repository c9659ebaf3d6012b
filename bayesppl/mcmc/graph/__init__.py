"""Evaluation of PyTensor graphs in NumPy, with batch axes and without compilation."""

"""The networks' forward passes, written once over a set of operations that NumPy and PyTorch both provide."""

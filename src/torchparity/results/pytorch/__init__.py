"""The CSV files of PyTorch's benchmark runner."""

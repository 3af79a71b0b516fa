"""The other forms that a PyTorch model comes in, each brought into that of an ordinary module."""

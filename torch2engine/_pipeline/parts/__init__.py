"""Running the largest parts of a program on engines, and the rest in PyTorch."""

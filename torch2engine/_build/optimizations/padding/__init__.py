"""Keeping the rows that a filter or NMS leaves in a buffer of known size, beside their count.

Each size that the data decides makes the GPU wait for the host, and the kernels behind it are several times slower.
So the cut to size moves down the graph, as far as there are operators that can work on the whole buffer.
"""

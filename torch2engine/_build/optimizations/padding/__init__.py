"""Keeps the rows that a filter or NMS selects in a padded buffer of known capacity, together with their count.

Each data-dependent size makes the GPU wait for the host, and the kernels after it are several times slower.
So the slice to the real size moves down the graph, past every operator that can work on the whole buffer.
"""

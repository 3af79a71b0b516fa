"""Writing reduced precision into a float32 graph. Needs no GPU, and imports no torch."""

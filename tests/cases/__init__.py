"""Models to convert, of the kinds that people report trouble with."""

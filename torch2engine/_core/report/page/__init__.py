"""A report as one web page: the verdict, the picture of the model, and the tables."""

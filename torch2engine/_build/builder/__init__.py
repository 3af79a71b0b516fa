"""TensorRT's parser and builder, kept in a child process."""

"""Models. Each is built by calling it with one input's shape, the number of classes and, for text, of tokens."""

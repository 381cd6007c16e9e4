"""Models. Each is built by calling it with (channels, height, width) and the number of classes."""

"""The guard on what a round does to the model's predictions."""

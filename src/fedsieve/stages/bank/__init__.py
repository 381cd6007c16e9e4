"""The trigger bank, the default detector. docs/defence.md explains the method."""

"""Attacks that lower accuracy, and plant no backdoor."""

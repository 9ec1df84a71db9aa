"""Measurements of refold that want a process to themselves. Each returns a dict of numbers."""

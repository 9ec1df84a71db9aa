"""Models and tools that others provide."""

"""The decisions, the actors that carry them out, and the runtime."""

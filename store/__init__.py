"""The log and its back ends. It knows records, not agents."""

"""An embedded runtime for LLM agents in which the log is the truth."""

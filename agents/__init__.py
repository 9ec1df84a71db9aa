"""What users define: agents, tools, models, middleware and policy."""

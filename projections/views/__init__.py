"""Users' projections: their definition, the folding of the log into views, and their upkeep."""

"""The PostgreSQL back end: one log in a database, shared by many machines."""

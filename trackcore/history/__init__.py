"""The history database: its schema, its queries, and the search by photo."""

"""Writing the history database."""

"""One global ID for each person at a site."""

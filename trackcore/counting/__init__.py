"""Counting people across lines and in zones."""

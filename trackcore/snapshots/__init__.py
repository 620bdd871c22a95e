"""Encoding of stored state, and its migrations."""

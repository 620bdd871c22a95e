"""Sinks write events to files. Each receives every event of a local run, and selects the types that it writes."""

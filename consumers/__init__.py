"""Stages and sinks. Each turns events into trackcore calls and back."""

"""The first level: frame-to-frame tracking."""

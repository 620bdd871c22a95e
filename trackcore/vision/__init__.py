"""Image operations that need no model."""

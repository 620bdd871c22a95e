"""Settings: their definition, loading and resolution."""

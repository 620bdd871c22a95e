"""A simulated scene, with its cameras and detector."""

"""Instance masks: the type, its encoding, segmentation and propagation."""

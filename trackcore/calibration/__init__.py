"""Calibration of a site's cameras from the tracks of the people who walk through it."""

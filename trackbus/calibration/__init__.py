"""The input and output of `trackbus calibrate`. The algorithms are in trackcore.calibration."""

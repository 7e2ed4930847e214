"""Calibration computes quantized codes and scales from weights and calibration data."""

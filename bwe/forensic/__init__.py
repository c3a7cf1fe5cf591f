"""Comparing a questioned recording with references, as a calibrated likelihood ratio."""

"""The steps that run.sh invokes in stages 0 to 9."""

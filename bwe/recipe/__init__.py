"""The bandwidth study. run.sh defines the order of its stages."""

"""Implementations of the commands on data dirs, without argument parsing or printing."""

"""Clip sources and their transforms: wav.scp entries, clip lists and views."""

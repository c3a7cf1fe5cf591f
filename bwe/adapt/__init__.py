"""Unsupervised adaptation of an extractor to telephone audio; the entry point is `system.adapt`."""

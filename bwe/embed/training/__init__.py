"""Training extractors on stored features."""

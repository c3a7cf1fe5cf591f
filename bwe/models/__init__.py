"""Systems on disk (an extractor with its back end): locating, loading and use as a loss."""

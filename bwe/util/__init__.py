"""General utilities: files, options, progress reporting and HTML pages."""

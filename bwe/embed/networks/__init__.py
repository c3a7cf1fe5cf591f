"""Neural networks and statistical models, independent of file formats."""

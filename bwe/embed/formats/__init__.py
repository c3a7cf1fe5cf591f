"""Model file formats of bwe and other toolkits, and the extractors that load them."""

"""Speaker embedding extraction. `extractor` defines the interface and `kinds` is the registry."""

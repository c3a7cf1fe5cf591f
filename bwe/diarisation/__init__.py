"""Speaker diarisation, with the same extractor that scores the recording."""

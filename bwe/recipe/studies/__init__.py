"""The optional studies of stage 10."""

"""The plan of a run: its settings, systems and table of conditions."""

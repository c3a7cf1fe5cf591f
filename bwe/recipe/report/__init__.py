"""Presentation of the results: tables, summary sentences, plots and the HTML report."""

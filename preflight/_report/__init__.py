"""Findings, the report, and one file for each format."""

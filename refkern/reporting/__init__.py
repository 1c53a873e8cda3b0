"""Findings, reports and their text form."""

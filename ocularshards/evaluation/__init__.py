"""Protocols, error rates, fusion and the report."""

"""Descriptors, scores, protocols, fusion and the report."""

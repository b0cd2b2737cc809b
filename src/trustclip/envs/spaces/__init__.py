"""Gymnasium's spaces as the flat rows that a policy reads and writes."""

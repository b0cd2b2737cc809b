"""Users' code between the parts of an iteration, and what it may read and change."""

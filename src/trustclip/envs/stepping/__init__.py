"""What happens to a driver's step: it is checked, normalised and counted."""

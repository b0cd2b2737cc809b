"""The engine that runs a whole update of the built-in networks in one compiled call."""

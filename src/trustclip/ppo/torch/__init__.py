"""The engine that updates any torch module, on its own device."""

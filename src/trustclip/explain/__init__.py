"""Why an agent did what it did."""

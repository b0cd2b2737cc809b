"""What a compiled loop is made of: shared objects, calls by address, and a team of threads."""

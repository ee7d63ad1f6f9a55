"""The first phase: removes what only hides one op from the next."""

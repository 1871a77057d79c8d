"""kmm doctor: whether a cluster can work, from its API alone."""

"""Getting a driver ready for a kernel that a node has installed, before the node boots it."""

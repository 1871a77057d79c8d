"""The operator's process: configuration, servers and wiring."""

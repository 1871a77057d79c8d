"""The controller loop, leader election and events. Knows no KMM."""

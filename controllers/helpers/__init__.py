"""What the reconcilers share."""

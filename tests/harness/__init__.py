"""What the tests on the sandbox share."""

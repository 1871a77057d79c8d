"""One reconciler a file: read the cache, ask the rules, write."""

"""Finds out why a load would fail, and changes nothing in the kernel.

It never refuses what the kernel would accept. Where it cannot know, it says nothing.
"""

"""Generates the chart's CRDs from kmm.api, and its admission policy from kmm.rules.validation."""

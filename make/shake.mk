.PHONY: shake

SHAKE ?= 0.25
SHAKEN := tests/operator tests/rollout tests/images tests/cli tests/manager tests/sandbox/test_nodes.py

# SHAKE is the share of the kinds of request, and of the watches, that are slow.
shake: $(INSTALLED)
	SHAKE=$(SHAKE) PYTHONPATH=$(CURDIR)/tests/shake $(BIN)/pytest -p shake -n 8 $(or $(ARGS),$(SHAKEN))

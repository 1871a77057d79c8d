.PHONY: soak mutants

HISTORIES ?= 10000

soak: $(INSTALLED)
	HISTORIES=$(HISTORIES) $(BIN)/pytest -q -n auto tests/model
	SEARCH=deep $(BIN)/pytest -q -s tests/search

mutants: $(INSTALLED)
	$(BIN)/python -m tests.model.mutants

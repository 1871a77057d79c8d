.PHONY: soak mutants

soak: $(INSTALLED)
	HISTORIES=100000 $(BIN)/pytest -q -n auto tests/model

mutants: $(INSTALLED)
	$(BIN)/python -m tests.model.mutants

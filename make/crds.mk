.PHONY: crds

crds: $(INSTALLED)
	$(BIN)/python -m kmm.crds

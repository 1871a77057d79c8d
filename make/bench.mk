.PHONY: bench starts

N ?= 100

# make bench N=1000 ARGS='fleet upgrade --against main'; ARGS=--help tells the rest.
bench: $(INSTALLED)
	$(BIN)/python -m tests.bench --nodes $(N) $(ARGS)

starts: $(INSTALLED)
	$(BIN)/python -m tests.bench.starts $(N)

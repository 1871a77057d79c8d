.PHONY: bench

N ?= 100

# make bench N=1000 ARGS='fleet --operator /path/to/manager'; ARGS=--help tells the rest.
bench: $(INSTALLED)
	$(BIN)/python -m tests.bench --nodes $(N) $(ARGS)

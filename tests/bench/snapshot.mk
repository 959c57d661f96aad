.PHONY: bench-snapshot
bench-snapshot: all ## measure how a snapshot of 2 GiB delays calls under sparse load
	PYTHONPATH=tests/interop "$$(deploy/python-env tf)" -B tests/bench/snapshot.py $(ARGS)

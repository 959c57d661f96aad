.PHONY: bench-checkpoint
bench-checkpoint: all ## compare saving and restoring 1 GiB with a stock TensorFlow ps
	PYTHONPATH=tests/interop "$$(deploy/python-env tf)" -B tests/bench/checkpoint.py $(ARGS)

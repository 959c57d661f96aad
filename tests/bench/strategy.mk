.PHONY: bench-strategy
bench-strategy: all ## compare CPU per ParameterServerStrategy step with a stock TensorFlow ps
	PYTHONPATH=tests/interop "$$(deploy/python-env tf)" -B tests/bench/strategy.py $(ARGS)

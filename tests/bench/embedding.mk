.PHONY: bench-embedding
bench-embedding: all ## measure an embedding table's CPU, memory and pauses; ARGS picks cpu or growth
	PYTHONPATH=tests/interop:client/python "$$(deploy/python-env tf)" -B tests/bench/embedding.py $(ARGS)

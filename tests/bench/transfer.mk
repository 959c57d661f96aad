.PHONY: bench-transfer
bench-transfer: all ## compare latency and throughput with a stock task, from 4 bytes to 100 MB
	PYTHONPATH=tests/interop "$$(deploy/python-env tf)" -B tests/bench/transfer.py

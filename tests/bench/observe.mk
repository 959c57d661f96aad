.PHONY: bench-observe screenshot

bench-observe: all ## count the instructions that metrics and the profiler cost, with callgrind
	@deploy/install-packages callgrind
	PYTHONPATH=tests/interop "$$(deploy/python-env tf)" -B tests/bench/overhead.py $(ARGS)

screenshot: all ## take the picture of the status page again
	PYTHONPATH=tests/interop "$$(deploy/python-env tf)" -B tests/bench/screenshot.py $(ARGS)

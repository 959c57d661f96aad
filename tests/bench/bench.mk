# Benchmarks. ARGS goes to the script, which takes --help.

BENCH = PYTHONPATH=tests/interop "$$(deploy/python-env tf)" -B
.PHONY: bench bench-graph bench-native bench-growth bench-scale

$(BUILD)/bin/floor: $(call objects_of,tests/bench/floor.c) $(COMMON_OBJECTS)

bench: all $(BUILD)/bin/floor $(BUILD)/bin/gloo-allreduce ## measure paramd, stock TensorFlow and the floors, and draw the chart
	$(BENCH) tests/bench/overview.py $(ARGS)

bench-graph: all ## only the graph-mode part of that
	$(BENCH) tests/bench/cost.py $(ARGS)

bench-native: all $(BUILD)/bin/floor ## only the gRPC and Star part
	$(BENCH) tests/bench/native.py $(ARGS)

bench-growth: all ## measure cost with more clients, larger graphs, more threads and large neighbours
	$(BENCH) tests/bench/growth.py $(ARGS)

bench-scale: all ## measure memory over many steps and sessions, and cost with several workers
	$(BENCH) tests/bench/scale.py

$(BUILD)/bin/gloo-allreduce: tests/bench/gloo_allreduce.cc
	@deploy/install-packages bench-allreduce
	@mkdir -p $(@D)
	@echo "  CXX  $<"
	@$(CXX) -std=c++17 -O3 -march=native -pthread $< -lgloo -o $@

.PHONY: bench-allreduce
bench-allreduce: all $(BUILD)/bin/gloo-allreduce ## compare all-reduce with stock TensorFlow and Gloo
	PYTHONPATH=tests/interop "$$(deploy/python-env tf)" -B tests/bench/allreduce.py $(ARGS)

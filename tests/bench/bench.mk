# Benchmarks. ARGS goes to the script, which takes --help.

BENCH = PYTHONPATH=tests/interop:client/python "$$(deploy/python-env tf)" -B
FLOORS := $(BUILD)/bin/floor $(BUILD)/bin/rows-floor
.PHONY: bench-disk bench-rocksdb bench bench-graph bench-native bench-growth bench-scale bench-allreduce bench-checkpoint
.PHONY: bench-embedding bench-tables bench-snapshot bench-wal bench-saves bench-strategy bench-transfer bench-observe screenshot
.PHONY: bench-serving bench-serving-auc bench-report bench-torch

bench: all $(FLOORS) $(BUILD)/bin/gloo-allreduce $(BUILD)/bin/serving-clients.so
bench: ## run the main benchmarks and draw the chart; ARGS picks parts, and --publish updates the manual
	$(BENCH) tests/bench/overview.py $(ARGS)

bench-report: ## print the tables and draw the chart again from the last results; ARGS=--publish updates the manual
	PYTHONPATH=tests/interop python3 -B tests/bench/report.py $(ARGS)

bench-graph: all $(FLOORS) ## compare the CPU of a ps with stock TensorFlow's, in graph mode
	$(BENCH) tests/bench/cost.py $(ARGS)

bench-native: all $(FLOORS) ## the same for calls through paramd.v1 and Star
	$(BENCH) tests/bench/native.py $(ARGS)

bench-growth: all ## measure cost with more clients, larger graphs, more threads and large neighbours
	$(BENCH) tests/bench/growth.py $(ARGS)

bench-scale: all ## measure memory over many steps and sessions, and cost with several workers
	$(BENCH) tests/bench/scale.py

bench-allreduce: all $(BUILD)/bin/gloo-allreduce ## compare all-reduce with stock TensorFlow and Gloo
	$(BENCH) tests/bench/allreduce.py $(ARGS)

bench-checkpoint: all ## compare saving and restoring 1 GiB with a stock TensorFlow ps
	$(BENCH) tests/bench/checkpoint.py $(ARGS)

bench-embedding: all ## measure an embedding table's CPU, memory and pauses; ARGS picks cpu, growth or small
	$(BENCH) tests/bench/embedding.py $(ARGS)

bench-tables: all ## compare the CPU of a step on embedding tables with a bare server's; ARGS picks one, many or small
	$(BENCH) tests/bench/tables.py $(ARGS)

bench-torch: all ## compare the CPU of a PyTorch step on embedding tables with that of a local model
	PYTHONPATH=tests/interop:client/python "$$(deploy/python-env torch)" -B tests/bench/torch_step.py $(ARGS)

.PHONY: bench-failover
bench-failover: all ## measure pauses in failovers and moves, and what copies cost; ARGS picks pauses or cpu
	$(BENCH) tests/bench/failover.py $(ARGS)

bench-snapshot: all ## measure how a snapshot of 2 GiB delays calls under sparse load
	$(BENCH) tests/bench/snapshot.py $(ARGS)

bench-wal: all ## measure pushes with and without the write-ahead log, and its replay
	$(BENCH) tests/bench/wal.py $(ARGS)

bench-disk: all ## train a table on disk that is four times the memory budget, beside one in memory
	$(BENCH) tests/bench/disk.py $(ARGS)

ROCKSDB ?= /usr
bench-rocksdb: ## measure what those rows would cost in RocksDB; ROCKSDB is the prefix where it is installed
	@mkdir -p $(BUILD)/bin
	$(CC) -O2 -I. -I$(ROCKSDB)/include tests/bench/rocksdb_rows.c -L$(ROCKSDB)/lib -Wl,-rpath,$(ROCKSDB)/lib -lrocksdb \
		-o $(BUILD)/bin/rocksdb-rows
	@folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && \
		$(BUILD)/bin/rocksdb-rows "$$folder/16" 3376546 128 && $(BUILD)/bin/rocksdb-rows "$$folder/64" 988712 512

bench-saves: all ## measure saving and restoring, and the longest call during a save
	$(BENCH) tests/bench/saves.py $(ARGS)

bench-serving: all $(BUILD)/bin/serving-clients.so ## compare a follower's reads with Valkey's, and measure its lag; ARGS picks reads or lag
	$(BENCH) tests/bench/serving.py $(ARGS)

bench-serving-auc: all ## compare the AUC of followers of each dtype on UCI Adult; ARGS is the data set's folder
	PYTHONPATH=client/python "$$(deploy/python-env torch)" -B tests/python/follower_adult.py $(ARGS)

bench-strategy: all ## compare CPU per ParameterServerStrategy step with a stock TensorFlow ps
	$(BENCH) tests/bench/strategy.py $(ARGS)

.PHONY: bench-keras
bench-keras: all ## compare the CPU of all tasks for a Keras step with 26 tables: stock, paramd as the ps, and paramd's layers
	PYTHONPATH=tests/interop:client/python "$$(deploy/python-env tf)" -B tests/bench/keras_step.py $(ARGS)

bench-transfer: all ## compare latency and throughput with a stock task, from 4 bytes to 100 MB
	$(BENCH) tests/bench/transfer.py

bench-observe: all $(BUILD)/bin/paramd-unobserved ## count the instructions that metrics and the profiler cost
	@deploy/install-packages callgrind
	$(BENCH) tests/bench/overhead.py $(ARGS)

screenshot: all ## take the picture of the status page again
	$(BENCH) tests/bench/screenshot.py $(ARGS)

# ---- Programs to compare with ----

$(BUILD)/bin/floor: $(call objects_of,tests/bench/floor.c tests/bench/bare_server.c) $(call archives_of,server/net server/base common)
$(BUILD)/bin/rows-floor: $(call objects_of,tests/bench/rows_floor.c tests/bench/bare_server.c) $(call archives_of,server/net server/base common)
$(call objects_of,tests/bench/rows_floor.c): FILE_FLAGS := -O3 -march=native -ffp-contract=fast
$(FLOORS) $(BUILD)/bin/paramd-unobserved: private GRPC = $(STATIC_GRPC) $(JOIN_BURSTS)

$(BUILD)/bin/serving-clients.so: $(call objects_of,tests/bench/serving_clients.c) | all
	@echo "  LINK $@"
	@$(LINK) -shared $< -L$(BUILD)/lib -lparamd -Wl,-rpath,$(CURDIR)/$(BUILD)/lib -o $@

$(BUILD)/bin/gloo-allreduce: tests/bench/gloo_allreduce.cc
	@deploy/install-packages bench-allreduce
	@mkdir -p $(@D)
	@echo "  CXX  $<"
	@$(CXX) -std=c++17 -O3 -march=native -pthread $< -lgloo -o $@

# The daemon without its metrics and its profiler. These objects take the place of those in the archives.
OBSERVED_SOURCES := server/runtime/exec/executor.c server/store/variable/variable.c server/kernels/framework/support.c \
	server/kernels/transfer/transfer_ops.c server/service/worker/recv_tensor.c server/net/peers.c server/daemon/modules/observe.c

$(BUILD)/bin/paramd-unobserved: $(OBSERVED_SOURCES:%.c=$(BUILD)/unobserved/%.o) $(call objects_of,server/daemon/main.c)
$(BUILD)/bin/paramd-unobserved: $(SERVER_ARCHIVES)
$(BUILD)/bin/paramd-unobserved: private MORE_LIBRARIES = $(SERVER_LIBRARIES)

$(BUILD)/unobserved/server/runtime/exec/executor.o: FILE_FLAGS := -DIS_EXECUTOR
$(BUILD)/unobserved/server/kernels/%.o: FILE_FLAGS := $(VECTORISE)
# The ordinary object stands for the headers that the file includes.
$(BUILD)/unobserved/%.o: %.c $(BUILD)/obj/%.o tests/bench/unobserved.h
	@mkdir -p $(@D)
	@$(COMPILE) -w -include tests/bench/unobserved.h -c $< -o $@

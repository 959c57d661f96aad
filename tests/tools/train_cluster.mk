# Like the examples, it sees only the public header and the shared library.

$(BUILD)/obj/tests/tools/train_cluster.o build/tidy/tests/tools/train_cluster.ok: LANGUAGE += -Iclient/lib

test-programs: $(BUILD)/bin/train-cluster

$(BUILD)/bin/train-cluster: $(BUILD)/obj/tests/tools/train_cluster.o $(BUILD)/lib/libparamd.so
	@echo "  LINK $@"
	@$(LINK) $< -L$(BUILD)/lib -Wl,-rpath,'$$ORIGIN/../lib' -lparamd -pthread -o $@

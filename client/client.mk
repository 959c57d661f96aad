# libparamd and what is built on it: paramctl, paramd-bench, the Python package and the examples.

# ---- libparamd, laid out in the build folder as it would be under a prefix ----

LIB_OBJECTS := $(call objects_of,$(call sources_in,client/lib))
LIB_DEPENDENCIES = $(ABSEIL) $(filter -l%,$(UTF8PROC)) -lprotobuf-c -levent_core -levent_pthreads -lxxhash -lssl -lcrypto -lm -pthread
OBJCOPY ?= objcopy
LIBRARY_FILES := $(addprefix $(BUILD)/,lib/libparamd.so lib/libparamd.a lib/pkgconfig/paramd.pc include/paramd.h)

all: $(LIBRARY_FILES)

# One object with what the library needs of common/. Only the names in paramd.h stay global, so that none of the
# rest can clash with a program's own.
$(BUILD)/obj/libparamd.o: $(LIB_OBJECTS) $(call archives_of,common)
	@$(LD) -r --force-group-allocation $^ $(filter %.a,$(UTF8PROC)) -o $@
	@$(OBJCOPY) --localize-hidden --wildcard --localize-symbol='utf8proc_*' $@

$(BUILD)/lib/libparamd.a: $(BUILD)/obj/libparamd.o
	@mkdir -p $(@D) && rm -f $@ && $(AR) rcs $@ $<

# The shared library has gRPC inside it, hidden. Two shared builds of gRPC cannot be in one process: the loader merges
# their C++ singletons whatever flags they are opened with, and TensorFlow and grpcio each bring a build of their own.
# Abseil and RE2 stay shared, since Debian's archives of them are not position-independent.
SHARED_BESIDE_GRPC := -lre2 -labsl_%
HIDDEN_GRPC ?= -Wl,--exclude-libs,ALL,-Bstatic,--start-group $(filter-out $(SHARED_BESIDE_GRPC),$(GRPC_AND_WHAT_IT_NEEDS)) \
	-Wl,--end-group,-Bdynamic $(filter $(SHARED_BESIDE_GRPC),$(GRPC_AND_WHAT_IT_NEEDS)) -lcares -lz

# It is never unloaded, since threads that have used it run one of its destructors when they exit.
$(BUILD)/lib/libparamd.so.0: $(BUILD)/obj/libparamd.o
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) -shared -Wl,-soname,$(@F),-z,nodelete,-z,now $< $(HIDDEN_GRPC) $(LIB_DEPENDENCIES) -o $@

$(BUILD)/lib/libparamd.so: $(BUILD)/lib/libparamd.so.0
	@ln -sf $(<F) $@

# Links a file that lies in a folder beside lib/, as it does in the build folder, under a prefix and in the wheel.
WITH_LIBPARAMD = -L$(BUILD)/lib -Wl,-rpath,'$$ORIGIN/../lib' -lparamd

$(BUILD)/include/paramd.h: client/lib/paramd.h
	@mkdir -p $(@D) && cp $< $@

$(BUILD)/lib/pkgconfig/paramd.pc: client/client.mk common/base/version.h | $(PACKAGES_INSTALLED)
	@mkdir -p $(@D)
	@printf '%s\n' 'prefix=$${pcfiledir}/../..' 'Name: paramd' 'Description: The C client of the paramd parameter server' \
		'Version: $(VERSION)' 'Cflags: -I$${prefix}/include' 'Libs: -L$${prefix}/lib -lparamd' \
		'Libs.private: $(GRPC) $(LIB_DEPENDENCIES)' >$@

$(BUILD)/obj/client/lib/table/loops.o: FILE_FLAGS = $(VECTORISE)

# ---- paramctl and paramd-bench ----

all: $(BUILD)/bin/paramctl $(BUILD)/bin/paramd-bench

$(BUILD)/bin/paramctl: $(call archives_of,client/ctl client/formats) $(SHARED_ARCHIVES)
$(BUILD)/bin/paramd-bench: $(call archives_of,$(PROGRAM_LAYERS)) $(SHARED_ARCHIVES)
$(BUILD)/bin/paramctl: $(call objects_of,client/ctl/main.c)
$(BUILD)/bin/paramd-bench: $(call objects_of,client/bench/main.c)
$(call archives_of,client/ctl): $(call objects_of,$(OP_DECLARATIONS))

# ---- The Python package ----

.PHONY: wheel

# The package's C extension keeps to the stable ABI, so the headers of any Python from 3.11 do.
# pkg-config is left to the recipes' shell, since make may have yet to install it.
PYTHON_INCLUDES = $(if $(PYTHON_HEADERS),-isystem $(PYTHON_HEADERS),$$(pkg-config --cflags python3 | sed 's/-I/-isystem /g'))
$(BUILD)/obj/client/python/%.o build/tidy/client/python/%.ok: private LANGUAGE += $(PYTHON_INCLUDES)

$(BUILD)/python/extension.so: $(call objects_of,$(call sources_in,client/python)) $(BUILD)/lib/libparamd.so
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) -shared -Wl,-z,nodelete $(filter %.o,$^) $(WITH_LIBPARAMD) -o $@

all: $(BUILD)/python/extension.so

wheel: $(BUILD)/bin/paramctl $(BUILD)/bin/paramd-bench
wheel: $(BUILD)/python/extension.so $(BUILD)/bin/paramd ## build the Python package's wheel in build/dist
	@rm -f $(BUILD)/dist/*.whl
	@PARAMD_BUILD=$(BUILD) python3 -B client/python/paramd_build.py $(BUILD)/dist

# ---- The op library for TensorFlow ----

$(BUILD)/tensorflow/paramd_ops.so: $(call objects_of,$(call sources_in,client/tensorflow)) $(BUILD)/lib/libparamd.so
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) -shared -Wl,-z,now $(filter %.o,$^) $(WITH_LIBPARAMD) -ldl -o $@

all wheel: $(BUILD)/tensorflow/paramd_ops.so

# ---- The examples ----

# They see only the public header, and link with the shared library, as a user's program does.

EXAMPLES := $(patsubst examples/%.c,$(BUILD)/bin/%,$(wildcard examples/*.c))
$(BUILD)/obj/examples/%.o build/tidy/examples/%.ok: LANGUAGE += -Iclient/lib

all: $(EXAMPLES)

$(EXAMPLES): $(BUILD)/bin/%: $(BUILD)/obj/examples/%.o $(BUILD)/lib/libparamd.so
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) $< $(WITH_LIBPARAMD) -lm -o $@

.PHONY: demo
demo: all ## train a click model on two daemons from four C clients
	@examples/demo $(BUILD)/bin

.PHONY: demo-failover
demo-failover: $(BUILD)/bin/paramd $(BUILD)/python/extension.so ## train a click model in PyTorch on three members, kill one and add one
	@etcd=$$(deploy/etcd) && python=$$(deploy/python-env torch) && PATH="$$(dirname "$$etcd"):$$PATH" \
		PARAMD_BUILD=$(BUILD) PYTHONPATH=client/python "$$python" -B examples/failover.py

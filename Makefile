# `make` builds the programs and libparamd in build/. `make help` lists the other targets.
#
# This file says how a source file is compiled and a layer is archived. The files that it includes at its end say what
# is made of the layers.

MAKEFLAGS += --no-builtin-rules --no-print-directory $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc))
.DELETE_ON_ERROR:
.SECONDARY:

.PHONY: all help clean FORCE
all: ## build the programs

help: ## list the targets
	@grep -hE '^[a-z-]+:.*## ' $(filter-out %.d,$(MAKEFILE_LIST)) | sed -E 's/:.*## /\t/' | expand -t 18

clean: ## remove all that was built
	rm -rf build

# ---- Layers ----

# A layer may use only itself and those after it, and the client's programs use nothing of the server. `make lint`
# checks the includes. Each layer is one archive, and they are linked in this order.
PROGRAM_LAYERS := client/bench client/ctl client/formats
COLLECTIVE_LAYERS := server/collective $(addprefix server/collective/,algorithms transfer group sequence base)
REPLICATION_LAYERS := $(addprefix server/replication/,member etcd copies protocol)
SERVER_LAYERS := server/daemon server/service $(REPLICATION_LAYERS) server/durable server/kernels server/kernels/framework \
	$(COLLECTIVE_LAYERS) server/net server/runtime server/store server/trace server/base
SHARED_LAYERS := client/lib common
LAYERS := client/python client/tensorflow $(PROGRAM_LAYERS) $(SERVER_LAYERS) $(SHARED_LAYERS)

# ---- Flags ----

# opt, portable, asan (with UBSan), tsan or fuzz. Each has a build folder of its own.
MODE ?= opt
BUILD := build$(if $(filter opt,$(MODE)),,/$(MODE))
VERSION := $(shell sed -n 's/.*PD_VERSION "\(.*\)"/\1/p' common/base/version.h)
GENERATED := build/generated
PACKAGES_INSTALLED := build/packages.stamp
ifeq ($(MODE),portable)
include deploy/portable/toolchain.mk
endif

MODE_FLAGS_opt := -O2 -g
MODE_FLAGS_portable := -O2
MODE_FLAGS_asan := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
MODE_FLAGS_tsan := -O1 -g1 -fsanitize=thread
MODE_FLAGS_fuzz := $(MODE_FLAGS_asan) -fsanitize=fuzzer-no-link
ifeq ($(MODE),fuzz)
CC := clang
CXX := clang++
else
# gold is quicker than the default linker, but newer systems lack it.
LINKER ?= $(if $(shell command -v ld.gold),-fuse-ld=gold)
endif
# For the files with hot loops, as their FILE_FLAGS.
VECTORISE := $(if $(filter opt portable,$(MODE)),-O3)
# Integer tensors wrap, and no kernel reads errno or the floating-point flags.
LANGUAGE := -std=c11 -D_GNU_SOURCE -fwrapv -fno-math-errno -fno-trapping-math -I. -isystem $(GENERATED)
# A new compiler's new warnings must not stop a user's build.
WERROR ?= $(if $(filter lint build/tidy/%,$(MAKECMDGOALS)),-Werror)
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes $(WERROR)
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) $(MODE_FLAGS_$(MODE)) $(FILE_FLAGS) -pthread -fPIC -fvisibility=hidden -MD -MP $(CFLAGS)
# C++ is only for calling a library that has no C interface.
CXX_LANGUAGE := -std=c++17 -I.
CXX_WARNINGS := -Wall -Wextra -Wshadow -Wmissing-declarations $(WERROR)
COMPILE_CXX = $(CXX) $(CXX_LANGUAGE) $(CXX_WARNINGS) $(MODE_FLAGS_$(MODE)) -pthread -fPIC -fvisibility=hidden -MD -MP $(CXXFLAGS)
LINK = $(CC) $(MODE_FLAGS_$(MODE)) -pthread $(LINKER) -Wl,--as-needed $(LDFLAGS)

GRPC := -lgrpc -lgpr
# What common/rpc/library.cc calls. Only a gRPC that logs through Abseil lists the libraries of that log.
ABSEIL ?= $(filter -labsl_synchronization -labsl_log_%,$(sort $(shell pkg-config --static --libs gpr))) -l:libstdc++.so.6
# Static, so that neither libparamd nor the Python package needs it at run time.
UTF8PROC ?= $(shell $(CC) -print-file-name=libutf8proc.a)
# What every program links with. One that needs more sets MORE_LIBRARIES. RE2 comes after gRPC, so that a program with
# a static gRPC uses the RE2 in that.
LIBRARIES = $(GRPC) -lre2 $(ABSEIL) -lprotobuf-c -levent_core -levent_pthreads -ljansson -lxxhash $(UTF8PROC) -lssl -lcrypto \
	-lm -ldl

# ---- From folders to files ----

PROTOS := $(shell find proto -name '*.proto')
PROTO_SOURCES := $(PROTOS:proto/%.proto=$(GENERATED)/%.pb-c.c)
# The compiler cannot be asked, since make may have yet to install it.
SOURCES_FOR_OTHER_PROCESSORS := $(if $(filter x86_64,$(shell uname -m)),,server/kernels/framework/simd/avx2.c)

sources_in = $(filter-out $(SOURCES_FOR_OTHER_PROCESSORS),$(sort $(shell find $(1) -name '*.c' -o -name '*.cc')))
objects_of = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))
archives_of = $(patsubst %,$(BUILD)/layers/%.a,$(1))
# A layer's folder may have another layer inside it.
sources_of_layer = $(filter-out $(addsuffix /%,$(filter $(1)/%,$(LAYERS))),$(call sources_in,$(1)))

SHARED_ARCHIVES := $(call archives_of,$(SHARED_LAYERS))
SERVER_ARCHIVES := $(call archives_of,$(SERVER_LAYERS)) $(SHARED_ARCHIVES)

# ---- Rules ----

build/packages.stamp: deploy/install-packages deploy/packages.txt
	@deploy/install-packages build
	@mkdir -p $(@D) && touch $@

$(GENERATED)/%.pb-c.c: proto/%.proto | $(PACKAGES_INSTALLED)
	@mkdir -p $(GENERATED)
	@protoc -Iproto --c_out=$(GENERATED) $<

$(BUILD)/obj/%.o: %.c | $(PROTO_SOURCES)
	@mkdir -p $(@D)
	@echo "  CC   $<"
	@$(COMPILE) -c $< -o $@

$(BUILD)/obj/%.o: %.cc | $(PACKAGES_INSTALLED)
	@mkdir -p $(@D)
	@echo "  CXX  $<"
	@$(COMPILE_CXX) -c $< -o $@

$(foreach layer,$(LAYERS),$(eval $(call archives_of,$(layer)): $(call objects_of,$(call sources_of_layer,$(layer)))))
$(call archives_of,common): $(call objects_of,$(PROTO_SOURCES))

# A thin archive names its objects by their paths, so two folders of a layer may have files of one name.
$(BUILD)/layers/%.a:
	@mkdir -p $(@D) && rm -f $@
	@$(AR) rcsT $@ $^

$(BUILD)/bin/%:
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(MORE_LIBRARIES) $(LIBRARIES) -o $@

include server/server.mk client/client.mk deploy/install.mk deploy/portable/portable.mk
include tests/tests.mk tests/simulation/simulation.mk tests/lint.mk tests/tsan/tsan.mk tests/fuzz/fuzz.mk tests/bench/bench.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

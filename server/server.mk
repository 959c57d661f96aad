# The daemon, its libraries and the sources that are generated for it.

all: $(BUILD)/bin/paramd

# ---- Libraries ----

# OpenBLAS is linked statically, so that the system's choice of BLAS does not matter, and so that
# kernels/linalg/openblas.c can configure it before it starts.
OPENBLAS ?= -l:liblapacke.a /usr/lib/$(shell $(CC) -print-multiarch)/openblas-pthread/libopenblas.a
BLAS = $(OPENBLAS) -l:libgfortran.so.5

# libcurl is not among them: server/store/files/s3/libcurl.h loads it when it is needed.
S3_LIBRARIES := -lexpat

# For a program that links SERVER_ARCHIVES.
SERVER_LIBRARIES = $(BLAS) -lsleef -lisal -lsnappy -lz -levent_extra $(S3_LIBRARIES)

# Calls between gRPC's shared libraries, and their thread-local variables, make a small call a tenth dearer.
GRPC_AND_WHAT_IT_NEEDS = $(filter -lgrpc -lgpr -lupb% -lutf8_range% -lre2 -laddress_sorting -labsl_%, \
	$(sort $(shell pkg-config --static --libs grpc re2)))
STATIC_GRPC ?= -Wl,-Bstatic,--start-group $(GRPC_AND_WHAT_IT_NEEDS) -Wl,--end-group,-Bdynamic,--gc-sections -lcares -lz
# See common/rpc/burst.h.
JOIN_BURSTS ?= -Wl,--wrap=sendmsg,--wrap=epoll_wait

$(BUILD)/bin/paramd: $(call objects_of,server/daemon/main.c) $(SERVER_ARCHIVES)
$(BUILD)/bin/paramd: private MORE_LIBRARIES = $(SERVER_LIBRARIES)
$(BUILD)/bin/paramd: private GRPC = $(STATIC_GRPC) $(JOIN_BURSTS)

# ---- Hot loops ----

AVX2 := -mavx2 -mfma
$(BUILD)/obj/server/kernels/%.o: FILE_FLAGS := $(VECTORISE)
# An embedding table must have the same bits on every processor, so it gets no fused multiply-add.
$(BUILD)/obj/server/store/embedding/%.o: FILE_FLAGS := $(VECTORISE) -ffp-contract=off
$(BUILD)/obj/common/tensor/narrowing.o: FILE_FLAGS := $(VECTORISE)
$(BUILD)/obj/server/kernels/framework/simd/avx2.o: FILE_FLAGS := $(VECTORISE) $(AVX2) -ffp-contract=fast

# ---- Generated sources ----

# A line for each file NAME_ops.c. It is rewritten only when the list changes.
OP_FAMILIES := $(sort $(patsubst %_ops.c,%,$(notdir $(filter %_ops.c,$(call sources_in,server/kernels)))))
$(GENERATED)/families.inc: FORCE
	@mkdir -p $(@D)
	@printf 'PD_FAMILY_NAMED(%s)\n' $(OP_FAMILIES) | cmp -s - $@ || printf 'PD_FAMILY_NAMED(%s)\n' $(OP_FAMILIES) >$@
$(BUILD)/obj/server/kernels/kernels.o: $(GENERATED)/families.inc

# The ops' declarations without their kernels, for paramctl and paramd-bench. Each mode writes its own.
OP_DECLARATIONS := $(BUILD)/generated/op_declarations.c
$(BUILD)/bin/print-declarations: $(call objects_of,server/kernels/print_declarations.c) $(SERVER_ARCHIVES)
$(BUILD)/bin/print-declarations: private MORE_LIBRARIES = $(SERVER_LIBRARIES)
$(OP_DECLARATIONS): $(BUILD)/bin/print-declarations
	@mkdir -p $(@D)
	@$< >$@

# Prints a file as the elements of an array of bytes.
as_c_bytes = od -An -v -tu1 $(1) | sed -E 's/([0-9]+)/\1,/g'

# The files of the status page.
$(GENERATED)/page/%.inc: server/service/observe/page/%
	@mkdir -p $(@D)
	@$(call as_c_bytes,$<) >$@
$(BUILD)/obj/server/service/observe/pages.o: \
	$(patsubst server/service/observe/%,$(GENERATED)/%.inc,$(wildcard server/service/observe/page/*))

# The descriptors that server reflection hands out.
$(GENERATED)/descriptors.inc: $(PROTOS) | $(PACKAGES_INSTALLED)
	@mkdir -p $(@D)
	@protoc -Iproto --descriptor_set_out=$@.pb $(PROTOS)
	@$(call as_c_bytes,$@.pb) >$@
$(BUILD)/obj/server/service/standard/schemas.o: $(GENERATED)/descriptors.inc

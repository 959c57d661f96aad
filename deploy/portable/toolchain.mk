# MODE=portable builds with conda-forge's compiler and libraries, and the headers of an old glibc. It takes nothing
# from the system, and shares no file with the other modes. `make portable` sets TOOLCHAIN.

$(if $(TOOLCHAIN),,$(error MODE=portable is for `make portable`, which installs its toolchain))
TARGET := $(shell uname -m)-conda-linux-gnu
export PATH := $(TOOLCHAIN)-protoc/bin:$(TOOLCHAIN)/bin:$(PATH)

# COMPILER_LAUNCHER may name ccache.
CC := $(COMPILER_LAUNCHER) $(TOOLCHAIN)/bin/$(TARGET)-gcc
CXX := $(COMPILER_LAUNCHER) $(TOOLCHAIN)/bin/$(TARGET)-g++
LD := $(TARGET)-ld
AR := $(TARGET)-ar
OBJCOPY := $(TARGET)-objcopy
LINKER :=
CFLAGS := -isystem $(TOOLCHAIN)/include
CXXFLAGS := $(CFLAGS)
LDFLAGS := -L$(TOOLCHAIN)/lib -Wl,-rpath,$(TOOLCHAIN)/lib,-rpath-link,$(TOOLCHAIN)/lib
GENERATED := $(BUILD)/generated
PACKAGES_INSTALLED :=

PYTHON_HEADERS := $(wildcard $(TOOLCHAIN)/include/python3.*)
OPENBLAS := -l:libopenblas.a
# conda-forge has only shared builds of the rest. bundle.py hides them afterwards.
UTF8PROC := -lutf8proc
STATIC_GRPC := -lgrpc -lgpr
HIDDEN_GRPC := $(STATIC_GRPC)
ABSEIL := $(addprefix -labsl_,synchronization log_globals log_internal_globals log_internal_log_sink_set log_sink) -lstdc++
JOIN_BURSTS := $(BUILD)/obj/deploy/portable/interpose.o
$(BUILD)/bin/paramd: | $(JOIN_BURSTS)

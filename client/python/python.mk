.PHONY: wheel

# The Python package's own libparamd has gRPC inside it, hidden. Two shared builds of gRPC cannot be in one process:
# the loader merges their C++ singletons whatever flags they are opened with, and grpcio brings a build of its own.
GRPC_ARCHIVES := -lgrpc -lgpr -lupb -laddress_sorting

$(BUILD)/python/libparamd.so: $(BUILD)/obj/libparamd.o
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(LINK) -shared -Wl,-z,nodelete,--exclude-libs,ALL $< -Wl,-Bstatic,--start-group $(GRPC_ARCHIVES) \
		-Wl,--end-group,-Bdynamic $(LIB_DEPENDENCIES) $$(pkg-config --static --libs grpc) -l:libstdc++.so.6 -lm -o $@

all: $(BUILD)/python/libparamd.so

wheel: $(BUILD)/python/libparamd.so $(BUILD)/bin/paramd ## build the Python package's wheel in build/dist
	@PARAMD_BUILD=$(BUILD) python3 -B client/python/paramd_build.py $(BUILD)/dist

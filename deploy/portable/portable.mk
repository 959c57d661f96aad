# The wheel and the tarball that need nothing but glibc, and the tests of them on other systems.

.PHONY: portable portable-files test-portable test-debian-13

# What another toolchain has built is removed first, since the dates of its files tell make nothing.
portable: ## build a self-contained wheel and tarball in build/portable/dist; needs micromamba or conda
	@toolchain=$$(deploy/portable/toolchain) && \
		{ cmp -s "$$toolchain/installed" build/portable/toolchain || rm -rf build/portable; } && \
		mkdir -p build/portable && cp "$$toolchain/installed" build/portable/toolchain && \
		$(MAKE) MODE=portable TOOLCHAIN="$$toolchain" portable-files

test-portable: portable ## install and use those in bare Debian 11 and 13, and beside other packages; needs root
	tests/portable/use-in bullseye build/portable/dist
	tests/portable/use-in trixie build/portable/dist
	tests/portable/use-beside build/portable/dist

test-debian-13: ## build from source in a bare Debian 13, and run the demo there; needs root
	tests/portable/build-in trixie

ifeq ($(MODE),portable)
TARBALL := paramd-$(VERSION)-linux-$(shell uname -m)

portable-files: all $(MAN_PAGES)
	@rm -rf $(BUILD)/bundle $(BUILD)/dist
	@PYTHONPATH=client/python $(TOOLCHAIN)/bin/python -B deploy/portable/bundle.py $(BUILD)
	@PROGRAMS='$(PROGRAMS)' deploy/portable/make-tarball $(BUILD) $(TARBALL)
endif

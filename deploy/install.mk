# make install, uninstall and deb.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
UNITDIR ?= $(PREFIX)/lib/systemd/system

PROGRAMS := paramd paramctl paramd-bench
MAN_PAGES := $(foreach program,$(PROGRAMS),$(patsubst deploy/%.in,$(BUILD)/%,$(wildcard deploy/man/$(program).?.in)))

.PHONY: install uninstall deb

$(BUILD)/man/%: deploy/man/%.in deploy/man/make-page $(PROGRAMS:%=$(BUILD)/bin/%)
	@mkdir -p $(@D)
	@deploy/man/make-page $(BUILD)/bin/$(basename $*) $< >$@

INSTALLER = PREFIX='$(PREFIX)' LIBDIR='$(LIBDIR)' UNITDIR='$(UNITDIR)' DESTDIR='$(DESTDIR)' PROGRAMS='$(PROGRAMS)' \
	deploy/install-files

install: all $(MAN_PAGES) ## install under PREFIX (/usr/local), staged in DESTDIR if that is given
	@$(INSTALLER) install $(BUILD)

uninstall: ## remove what install put there
	@$(INSTALLER) uninstall $(BUILD)

deb: all $(MAN_PAGES) ## build a Debian package in build/
	@deploy/install-packages deb
	@PROGRAMS='$(PROGRAMS)' deploy/debian/make-deb $(BUILD) $(VERSION)

.PHONY: test-systemd
test-systemd: deb ## install the package in a container and run its units there; needs root
	@deploy/install-packages systemd-test
	tests/systemd/run $(BUILD)/paramd_$(VERSION)_$$(dpkg --print-architecture).deb

.PHONY: test-systemd
test-systemd: deb ## install the package in a virtual machine and run its units there; needs root
	@deploy/install-packages systemd-vm
	tests/systemd/run $(BUILD)/paramd_$(VERSION)_amd64.deb

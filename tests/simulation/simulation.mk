# The simulation of the replication protocol.

PROTOCOL := server/replication/protocol
SIMULATION := $(BUILD)/bin/replication-simulation
SIMULATION_PARTS := $(call objects_of,$(call sources_in,tests/simulation)) $(call archives_of,$(PROTOCOL) common)
SEEDS ?= 10000

$(SIMULATION): $(SIMULATION_PARTS)
test-programs: $(SIMULATION)

.PHONY: simulate simulate-scale simulate-mutants test-simulation

simulate: $(SIMULATION) ## simulate replicated clusters in storms of faults, with SEEDS seeds (10,000)
	$< storms 1 $(SEEDS)

simulate-scale: $(SIMULATION) ## simulate a cluster of 1,000 members, and print what it costs
	$< scale 1000

simulate-mutants: $(SIMULATION) ## check that the simulation catches faults put into the protocol; MUTANTS picks some
	@python3 -B tests/simulation/mutants.py $(BUILD)/mutants '$(COMPILE)' '$(LINK)' '$(SIMULATION_PARTS)' '$(LIBRARIES)' $(MUTANTS)

test-simulation: $(SIMULATION) ## run some hundred seeds of the simulation, and its quickest mutants
	$< storms 1 500
	$< scenes 10
	@$(MAKE) simulate-mutants MUTANTS="no-epoch-check no-lease-wait learner-counts-late"

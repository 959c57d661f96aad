LIBRARIES += -lsystemd

// A real TCP connection, for tests of what the kernel does with one.
#pragma once

typedef struct link_ends {
  int sender, receiver;
} link_ends;

// The caller closes both. They block, and the sender has TCP_NODELAY.
link_ends connect_over_loopback(void);

// The StarRunGraph op keeps one client for each target, shared by all its nodes.
#pragma once

// Call when no run is left, and not from a network thread.
void pd_star_run_graph_close_clients(void);

"""Starting a pair on this machine or on a cluster, and testing Pairing itself on new hardware."""

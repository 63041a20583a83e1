"""Planning for a cluster with no GPU and no process group."""

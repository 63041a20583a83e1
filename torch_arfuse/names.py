"""The names of DDP's own choices, which plans and routes share."""

FLAT = "flat"
"""DDP's own path, which every process group has: one allreduce over all ranks."""
RAW = "raw"
"""DDP's own encoding: the values as they are."""

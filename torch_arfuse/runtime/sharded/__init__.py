"""What a sharded optimizer stands on: reduce-scattered gradients, and weights gathered ahead."""

from .sharding import Sharding

__all__ = ["Sharding"]

"""``ShardedOptimizer``: an element-wise optimizer whose work and state the ranks share."""

from .sharded import ShardedOptimizer

__all__ = ["ShardedOptimizer"]

"""ShardedOptimizer, with the gradients that it reduce-scatters and the weights that it gathers."""

from .optimizer import ShardedOptimizer

__all__ = ["ShardedOptimizer"]

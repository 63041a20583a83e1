"""Everything that knows the ranks: process groups, paths, and routes that run on them."""

from .paths import PATHS
from .peers import Peers
from .route import Route, Transfer
from .routes import Routes

__all__ = ["PATHS", "Peers", "Route", "Routes", "Transfer"]

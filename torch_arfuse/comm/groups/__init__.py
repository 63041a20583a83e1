"""The process groups that we make beside the model's own, and the threads or streams on them."""

from .communicator import Communicator
from .connect import GroupError
from .lease import Lease
from .manager import GroupManager, GroupSpec, Kind

__all__ = ["Communicator", "GroupError", "GroupManager", "GroupSpec", "Kind", "Lease"]

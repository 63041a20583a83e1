"""Cutting one model across ranks, by batch or by image height. See docs/deploy.md."""

from . import rules
from .agreement import DeployError
from .info import DeployInfo
from .module import Deployed, deploy
from .part import Part
from .registry import Call, rule

__all__ = ["Call", "DeployError", "DeployInfo", "Deployed", "Part", "deploy", "rule", "rules"]

"""Factors and growth for users' own `nn.Module`s. `shoestring.nn` exports them."""

from shoestring.growth.modules.factorizing import densify, factorize, memory_saved, refactorize, set_rank
from shoestring.growth.modules.growing import grow
from shoestring.growth.modules.low_rank_linear import LowRankLinear

__all__ = ["LowRankLinear", "densify", "factorize", "grow", "memory_saved", "refactorize", "set_rank"]

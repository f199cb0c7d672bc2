"""The update seam: a rule changes one weight, given its gradient and its state.

`__all__` is public: each rule as a `torch.optim.Optimizer`.
"""

from shoestring.optim.torch_optimizers import AdamMini, AdamW, Apollo, ApolloMini, GaLore, GaLoreMini, Muon

__all__ = ["AdamMini", "AdamW", "Apollo", "ApolloMini", "GaLore", "GaLoreMini", "Muon"]

"""Any model that transformers implements, as stages. Only a model of no family of ours imports this package."""

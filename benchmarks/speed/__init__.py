"""How fast Shoestring is, beside other programs."""

"""The page in the browser. Its server imports no torch: whatever computes is a process of its own."""

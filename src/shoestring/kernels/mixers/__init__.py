"""The kernels that mix tokens: attention, recurrences and the short convolution."""

"""The programs that the server starts, each as a process of its own. Only these may import torch."""

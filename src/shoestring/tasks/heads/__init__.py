"""What the tasks share whose models write no text: classify, tag, embed and rerank."""

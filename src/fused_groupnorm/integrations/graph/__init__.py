"""The graph pass: a ``torch.compile`` backend that rewrites Dynamo's graph around its norms."""

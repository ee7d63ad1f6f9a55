"""A convolution for sm_90 with the norms inside it. Only the graph pass calls it."""

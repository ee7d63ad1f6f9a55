"""What a call is: its operands, activations, layouts and checks."""

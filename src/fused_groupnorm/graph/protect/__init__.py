"""The last phase: makes backward look as it does in the stock model."""

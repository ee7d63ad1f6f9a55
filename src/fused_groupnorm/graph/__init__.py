"""The graph pass: rewrites a graph that Dynamo has traced. Start with phases.py."""

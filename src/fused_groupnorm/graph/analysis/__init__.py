"""What is known of a graph. Nothing here changes one."""

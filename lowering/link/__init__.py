"""From a pipeline to one graph: each step is lifted and classified, and the pieces are joined."""

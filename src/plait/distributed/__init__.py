"""Starting ranks, arranging them in a mesh, and what they say to each other."""

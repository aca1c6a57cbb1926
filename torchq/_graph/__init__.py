"""Records a call of a module as a graph, with all that must hold for the graph to be right."""

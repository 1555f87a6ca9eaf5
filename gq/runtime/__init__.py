"""From a graph to kernel launches: lowering, memory planning and the engine."""

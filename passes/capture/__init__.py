"""A model as a graph with facts: `recorder` from one eager run, `traced` from a graph that the user made."""

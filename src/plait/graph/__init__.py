"""What a model computes, as a graph of ops over a free number of rows."""

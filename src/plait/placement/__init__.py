"""Which device holds each weight and state, and running one graph over several."""

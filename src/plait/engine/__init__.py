"""Many requests over one context: scheduling, the step loop, sampling and embedding."""

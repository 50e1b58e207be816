"""Measuring a model on a text: its perplexity, its distance from a base model, and its importance matrix."""

from plait.measure.importance import Gathered, imatrix
from plait.measure.scores import Estimate, Scores
from plait.measure.scoring import perplexity

__all__ = ["Estimate", "Gathered", "Scores", "imatrix", "perplexity"]

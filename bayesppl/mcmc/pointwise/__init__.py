"""The pointwise log likelihood and the posterior predictive distribution, given draws of the parameters."""

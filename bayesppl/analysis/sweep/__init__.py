"""`sweep`: the posterior as a function of one parameter."""

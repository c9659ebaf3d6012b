"""`explain`: Bayes' rule step by step, evidence influence and parameter sensitivity."""

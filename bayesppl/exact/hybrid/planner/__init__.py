"""The search for the cheapest assignment of latent variables to elimination rules."""

"""Parameterized Diffusion Policy (PDP): a policy conditioned on a small behavior latent."""

"""DART: demonstrations with action noise fitted to the policy's errors, and clean labels."""

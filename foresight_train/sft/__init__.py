"""Supervised fine-tuning (SFT) of the plan, critique and refine roles."""

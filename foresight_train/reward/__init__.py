"""The Bradley-Terry reward model and the expert reward."""

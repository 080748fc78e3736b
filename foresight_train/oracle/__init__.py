"""Labels that a script or a teacher model supplies: goals, noisy plans, critiques and rankings."""

"""A trained model on a robot: the planner, its server and the export."""

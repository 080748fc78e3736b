"""EXPO: a base policy samples actions, an edit policy adjusts them, and a critic selects one."""

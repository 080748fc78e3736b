"""Candidate plans and their rankings: storage, the annotation queue and annotator agreement."""

"""Vision-language models that run on prefix trees, so that a scene is computed once."""

# TinyStories: short, simple stories for very small models.
path: roneneldan/TinyStories

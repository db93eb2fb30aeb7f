"""From what the user typed to a composed configuration. The only package that knows Hydra."""

"""The front end. A request goes one way: `main` or `prep.run`, `command`, `compose` (Hydra), `jobs`, then `run`."""

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")

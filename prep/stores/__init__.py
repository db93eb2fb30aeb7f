"""Where inputs and outputs live: folders, object stores, the hub and HTTP. Start with `store.py`."""

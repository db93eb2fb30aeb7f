"""inspect, verify and diff, over the Formats of files."""

"""What every task shares: artifacts, settings, the rank layout, errors and progress."""

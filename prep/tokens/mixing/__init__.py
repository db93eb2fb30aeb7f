"""Blending, deduplicating and shuffling finished token artifacts."""

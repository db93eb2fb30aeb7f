"""Runs whose ids a test can wait for."""

from dataclasses import replace

from prep.tracking.record import TrackedRun
from prep.tracking.sidecar import TrackingError, shared_channel


class Started(TrackedRun):
    def run_id(self):
        """Return the id once the store has created the run, or None if that failed."""
        channel = shared_channel()
        try:
            return (self.link or channel.wait(channel.send({"uri": self._uri, "start": self._start})))[
                "run_id"
            ]
        except TrackingError:
            return None


def start(store, settings=None, tags=None, parent=None):
    return Started(replace(store, tags=tags), "job", "tokenize", settings or {}, settings or {}, parent)

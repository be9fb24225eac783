"""Where, and since when, it is wrong. ``record``, ``releases`` and ``overlay`` load without torch."""

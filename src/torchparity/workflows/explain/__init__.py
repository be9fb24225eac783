"""Where, and since when, it is wrong. ``record`` and the modules of ``bisect`` load without torch."""

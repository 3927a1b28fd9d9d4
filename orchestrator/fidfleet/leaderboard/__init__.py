"""Leaderboards: fixed rules, a log of entries, and a ranking that is worked out from results."""

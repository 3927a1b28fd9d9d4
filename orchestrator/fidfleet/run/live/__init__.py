"""Scores models and images that are in the caller's memory, on one rank or on many.

A live set has no id until it has been read. So here the shards are computed first, and the job is
planned from them afterwards. `scoring.score_live` shows the steps in order.
"""

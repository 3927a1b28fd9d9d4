"""Finds the best of several generators by their forecasts. Sweeps and watches both use it."""

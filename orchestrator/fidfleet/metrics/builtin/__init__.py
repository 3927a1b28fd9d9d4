"""The built-in metrics. The registry imports each file here, and finds every `Metric` in it.

Planning loads them all, so a file imports torch only inside its functions.
"""

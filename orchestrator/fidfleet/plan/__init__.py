"""Turns a request into a job, without running any network or any code of the user's."""

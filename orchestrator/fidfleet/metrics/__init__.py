"""Each metric is a function of the stored evidence; `catalogue` says what each one needs."""

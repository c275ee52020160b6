"""Models at work: behind the System One HTTP API, as the Decision Index kit's engine, and on tables."""

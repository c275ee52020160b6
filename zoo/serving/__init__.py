"""Models behind the System One HTTP API, and behind the Decision Index kit's engine interface."""

"""Speed measurements, beside the peer where it is installed."""

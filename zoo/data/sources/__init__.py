"""Building rows from the columns of Hub datasets, or of local files like them."""

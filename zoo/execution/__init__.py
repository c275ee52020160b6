"""Where a bake-off's runs are trained: in this process, on several devices, or on a cluster."""

"""Image rows, from the files of public benchmarks and annotation sets."""

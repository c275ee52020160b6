"""Built-in readers of other package formats. They use `zoo.plugins` and nothing else of the project."""

"""Built-in vision adapters. They use `zoo.plugins` and nothing else of the project."""

"""Built-in torso plugins, one file a family. They use `zoo.plugins` and nothing else of the project."""

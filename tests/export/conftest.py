import pytest

import zoo


@pytest.fixture(scope="package")
def exported(trained, tmp_path_factory):
    """A package with stored questions, its export, and the ZOO_HOME that holds its graph. Change none of them."""
    package, root = trained("bert", layout="separate"), tmp_path_factory.mktemp("exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_HOME", str(root / "home"))
        zoo.pack(package, root / "export", format="onnx")
    return package, root / "export", root / "home"

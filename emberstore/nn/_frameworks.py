"""The error for a framework that is not installed."""

import importlib


def require(framework: str) -> None:
    """Import a framework, or name the extra that installs it, which has the same name."""
    try:
        importlib.import_module(framework)
    except ModuleNotFoundError as error:
        if error.name != framework:  # It is installed but broken, and its own error says more.
            raise
        if framework == "torchrec":  # Its build must match PyTorch's, so there is no extra for it.
            raise ModuleNotFoundError(
                "emberstore.nn.torchrec needs torchrec, which is not installed. docs/converting.md "
                "has the commands that install it",
                name=framework,
            ) from None
        raise ModuleNotFoundError(
            f"emberstore.nn.{framework} needs {framework}, which is not installed. "
            f'In a clone of emberstore, run: pip install ".[{framework}]"',
            name=framework,
        ) from None

"""scikit-build-core's hooks, with advice: without build isolation, pip installs no build tools."""

import sys
from collections.abc import Callable

MEND = "run `pip install scikit-build-core cmake ninja`, and try again"

try:
    from scikit_build_core import build, errors
except ModuleNotFoundError as error:
    sys.exit(f"fp8comm: {error}; {MEND}")


def __getattr__(name: str) -> Callable[..., object]:
    if name not in build.__all__:
        raise AttributeError(name)

    def hook(*arguments: object, **keywords: object) -> object:
        try:
            return getattr(build, name)(*arguments, **keywords)
        except (errors.CMakeNotFoundError, errors.NinjaNotFoundError) as error:
            sys.exit(f"fp8comm: {error}; {MEND}")

    return hook

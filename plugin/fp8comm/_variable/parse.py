"""Reads the value of FP8COMM_ENABLE."""

from _fp8comm_entry import VARIABLE
from fp8comm._enable import Request
from fp8comm.fsdp._enable import as_keep, choices

_YES = ("1", "true", "yes", "on")


def parse(value: str) -> Request:
    """For a value that does not say no."""
    operation = f"{VARIABLE} is {value!r}"
    given: dict[str, list[str]] = {
        key: [] for key in ("weights", "grads", "exempt", "include", "keep_fp8")
    }
    items = [] if value.lower() in _YES else value.rstrip(", ").split(",")
    for item in items:
        key, _, setting = (part.strip().strip("'\"") for part in item.partition("="))
        if key.lower() not in given or not setting or "=" in setting:
            raise ValueError(
                f"{operation}, in which {item.strip()!r} is no setting; it takes 1, 0, or a list "
                "with commas of weights=RECIPE, grads=RECIPE, exempt=PATTERN, include=PATTERN "
                "and keep_fp8=1 or a PATTERN. For several patterns, repeat the name"
            )
        given[key.lower()].append(setting)

    def recipe(direction: str) -> str | None:
        name, *others = [setting.lower() for setting in given[direction]] or ["auto"]
        if others:
            raise ValueError(f"{operation}, which sets {direction} more than once")
        return None if name == "none" else name

    recipes = choices(operation, recipe("weights"), recipe("grads"))
    kept = given["keep_fp8"]
    keep_fp8 = as_keep(operation, recipes[0], (len(kept) == 1 and kept[0].lower() in _YES) or kept)
    return Request(*recipes, given["exempt"], given["include"], keep_fp8)

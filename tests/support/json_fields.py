def fields(value, prefix=""):
    """The dotted names of all that a JSON document holds."""
    if isinstance(value, list):
        return {name for item in value for name in fields(item, prefix)}
    if isinstance(value, dict):
        return {name for key, item in value.items() for name in fields(item, f"{prefix}.{key}")}
    return {prefix}

import textwrap

_INDENT = 24


class Report:
    """Prints each finding as it is made, since the next may take a while."""

    def __init__(self) -> None:
        self.failures = 0

    def section(self, title: str) -> None:
        print(title, flush=True)

    def fact(self, name: str, text: str) -> None:
        indented = textwrap.indent(text, " " * _INDENT).lstrip()
        print(f"  {name} ".ljust(_INDENT) + indented, flush=True)

    def warning(self, name: str, text: str, mend: str) -> None:
        self.fact(name, f"warning: {text}\nto mend: {mend}")

    def failure(self, name: str, text: str, mend: str) -> None:
        self.failures += 1
        self.fact(name, f"FAILED: {text}\nto mend: {mend}")

    def conclude(self) -> int:
        """Returns the exit status."""
        if self.failures == 0:
            print("fp8comm works.")
            return 0
        print(f"{self.failures} {'check' if self.failures == 1 else 'checks'} failed.")
        return 1

"""The `xihe` command: `xihe NAME ...` is `python NAME.py ...`, from any folder."""

import ast
import runpy
import sys
from pathlib import Path

from xihe import __version__, scripts


def overview() -> str:
    lines = ["usage: xihe COMMAND [flags]    (xihe COMMAND --help lists the flags)", ""]
    for name in scripts.COMMANDS:
        docstring = ast.get_docstring(ast.parse(Path(scripts.__path__[-1], f"{name}.py").read_bytes())) or ""
        lines.append(f"  {name:<18}{docstring.splitlines()[0]}")
    return "\n".join(lines)


def main() -> None:
    name, *flags = sys.argv[1:] or ["--help"]
    if name in ("--help", "-h", "--version"):
        print(f"xihe {__version__}" if name == "--version" else overview())
        return
    script = name.removesuffix(".py").replace("-", "_")
    if script not in scripts.COMMANDS:
        sys.exit(f"error: there is no command {name!r}\n{overview()}")
    sys.argv[1:] = flags
    runpy.run_module(f"xihe.scripts.{script}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()

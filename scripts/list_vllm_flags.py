#!/usr/bin/env python3
"""Print the flags of `vllm serve`, read from a wheel's source without importing it.

    scripts/list_vllm_flags.py vllm-0.35.0-*.whl > tests/app/vllm_flags.txt

A line holds a flag's spellings, what it takes (switch, value or list), and its default if the source has a literal.
"""

import argparse
import ast
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

Row = tuple[list[str], str, ast.expr | None]

SERVER_FLAGS = "vllm/entrypoints/common/cli_args.py"
ENGINE_FLAGS = "vllm/engine/arg_utils.py"
# Declared as lists, but read as one word.
ONE_WORD = {"allowed_origins", "allowed_methods", "allowed_headers", "middleware"}


class Wheel:
    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.startswith("vllm/config/") and name.endswith(".py")]
            self.modules = {name: ast.parse(archive.read(name)) for name in [*names, SERVER_FLAGS, ENGINE_FLAGS]}
        self.classes = {
            node.name: node
            for module in self.modules.values()
            for node in module.body
            if isinstance(node, ast.ClassDef)
        }

    def fields(self, name: str) -> dict[str, ast.AnnAssign]:
        return {ast.unparse(node.target): node for node in self.classes[name].body if isinstance(node, ast.AnnAssign)}

    def flags(self) -> Iterator[Row]:
        for owner in ("BaseFrontendArgs", "FrontendArgs"):
            for name, field in self.fields(owner).items():
                yield ["--" + name.replace("_", "-")], kind_of(field), field.value
        for module in (SERVER_FLAGS, ENGINE_FLAGS):
            yield from self.added_flags(self.modules[module])

    def added_flags(self, module: ast.Module) -> Iterator[Row]:
        """The calls of `add_argument`, most of which take their settings from a field of a configuration class."""
        variables = {ast.unparse(n.targets[0]): n.value for n in ast.walk(module) if isinstance(n, ast.Assign)}

        def field_of(node: ast.expr) -> ast.AnnAssign:
            match node:
                case ast.Name(id=name):
                    return field_of(variables[name])
                case ast.Dict(values=[first, *_]):
                    return field_of(first)
                case ast.Subscript(value=ast.Name(id=name), slice=key):
                    return field_of(ast.Subscript(variables[name], key, ast.Load()))
                case ast.Subscript(value=ast.Call(args=[owner]), slice=ast.Constant(value=str(key))):
                    return self.fields(ast.unparse(owner))[key]
            raise SystemExit(f"cannot follow {ast.unparse(node)}")

        for call in ast.walk(module):
            if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith(".add_argument")):
                continue
            names = [str(word.value) for word in call.args if isinstance(word, ast.Constant)]
            if not names or not names[0].startswith("-"):
                continue
            names.sort(key=lambda name: not name.startswith("--"))
            keywords = {keyword.arg: keyword.value for keyword in call.keywords}
            if None in keywords:
                field = field_of(keywords[None])
                yield names, kind_of(field), field.value
            else:
                yield names, "switch" if "action" in keywords else "value", keywords.get("default")


def alternatives(hint: ast.expr) -> set[str]:
    match hint:
        case ast.BinOp(left=left, right=right):
            return alternatives(left) | alternatives(right)
        case ast.Subscript(value=ast.Name(id="Annotated" | "SkipValidation"), slice=inner):
            return alternatives(inner.elts[0] if isinstance(inner, ast.Tuple) else inner)
    return {ast.unparse(hint).partition("[")[0]}


def kind_of(field: ast.AnnAssign) -> str:
    types = alternatives(field.annotation)
    if "bool" in types:
        return "value" if "str" in types else "switch"
    many = types & {"list", "set", "tuple"} and "Literal" not in types and ast.unparse(field.target) not in ONE_WORD
    return "list" if many else "value"


def literal(default: ast.expr | None) -> str:
    if isinstance(default, ast.Call):  # Field(default=1, gt=0)
        default = next((keyword.value for keyword in default.keywords if keyword.arg == "default"), None)
    if not isinstance(default, ast.Constant | ast.UnaryOp) or (value := ast.literal_eval(default)) is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    print(f"# The flags of `vllm serve` in vLLM {wheel.name.split('-')[1]}. Made by scripts/list_vllm_flags.py.")
    for names, kind, default in sorted(Wheel(wheel).flags(), key=lambda row: row[0]):
        print(f"{','.join(names)} {kind} {literal(default)}".rstrip())


if __name__ == "__main__":
    main()

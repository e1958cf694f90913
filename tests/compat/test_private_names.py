"""An upgrade of torch or of a host can break private names only where we know to look."""

import ast
import re
from pathlib import Path

import stepwatch

PACKAGE = Path(stepwatch.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
HOSTS = "lightning", "transformers", "tnt", "deepspeed_engine", "megatron"
ADAPTERS = tuple(f"integrations/{host}/" for host in HOSTS)
STANDARD_LIBRARY = {
    *("_replace", "_asdict", "_getframe", "_current_frames", "_exit", "_SubParsersAction"),
    *("_run_module_as_main", "_shutdown", "_run_exitfuncs"),
}


def names_defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def private_names_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=name):
                yield from re.findall(r"\b_[a-zA-Z]\w*", name)


def test_only_compat_and_the_adapters_use_private_names_of_other_packages():
    inner = [path for path in TREES if not path.as_posix().startswith(("compat/", *ADAPTERS))]
    ours = {name for path in inner for name in names_defined_in(TREES[path])}
    known = ours | {path.stem for path in TREES} | STANDARD_LIBRARY
    foreign = {path: set(private_names_in(tree)) - known for path, tree in TREES.items()}

    assert "_foreach_mul_" in foreign[Path("compat/tensors.py")]
    assert {path: foreign[path] for path in inner if foreign[path]} == {}

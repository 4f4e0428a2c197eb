"""Build a model from the user's own code, named as module:factory or FILE.py:factory."""

import ast
import copy
import importlib
import inspect
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ..errors import ArgumentError, BitwrightError

_INIT = "__init__.py"


def from_factory(module: str, name: str) -> nn.Module:
    """Call `name`, which may have dots, or copy it if it is a model."""
    with _as_script(module):
        factory = named_in(module, name)
        if isinstance(factory, nn.Module):
            return copy.deepcopy(factory)
        try:
            inspect.signature(factory).bind()
        except TypeError as error:
            raise ArgumentError(f"Cannot call {module}:{name}: {error}. Name one that takes no arguments.") from error
        model = factory()
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"{module}:{name} gives a {type(model).__name__}. It must be a function or class that takes no arguments "
            "and gives a model."
        )
    return model


def named_in(module: str, name: str) -> Any:
    """Import a module or a file, and return what it calls `name`."""
    with _as_script(module):
        found: Any = _imported(module)
        for part in name.removesuffix("()").split("."):
            if (found := getattr(found, part, None)) is None:
                raise ArgumentError(f"{module} has nothing named {name!r}. Check the spelling.")
    return found


@contextmanager
def _as_script(module: str) -> Iterator[None]:
    """Hide our command line from the user's argparse, and say where their code fails."""
    arguments, sys.argv = sys.argv, [module]
    try:
        yield
    except BitwrightError:
        raise
    except SystemExit as error:
        raise ArgumentError(
            f"{module} exits with {error.code!r}{_where(error)}. Put what it does as a script, such as reading its "
            'arguments, under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ArgumentError(f"Cannot import {module}: {error}. Run from its folder, or give its file.") from error
        raise ArgumentError(f"{module} raises {type(error).__name__}{_where(error)}: {error}") from error
    finally:
        sys.argv = arguments


def _where(error: BaseException) -> str:
    """Return the innermost line that is neither ours, Python's nor an installed library's."""
    others = ("<", str(Path(__file__).parents[1]), str(Path(inspect.__file__).parent))
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith(others) and "-packages" not in each.filename]
    return f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""


def _imported(module: str) -> ModuleType:
    importlib.invalidate_caches()
    path = Path(module.replace("\\", "/")).expanduser()
    files = [path] if module.endswith(".py") else [path / _INIT, Path(f"{path}.py")]
    file = next((each.resolve() for each in files if each.is_file()), None)
    is_path = module.endswith(".py") or "/" in module.replace("\\", "/") or module.startswith(".")
    if file is not None and (is_path or (file.name != _INIT and _levels(file))):
        return _from_file(file)
    if is_path:
        raise ArgumentError(f"The file {files[-1]} is missing. Check the path.")
    _search_first(Path.cwd())
    return importlib.import_module(module)


def _search_first(*folders: Path) -> None:
    names = list(dict.fromkeys(map(str, folders)))
    sys.path[:] = names + [each for each in sys.path if each not in names]


def _levels(file: Path) -> int:
    """Return how many folders up its relative imports reach."""
    nodes = ast.walk(ast.parse(file.read_bytes(), file))
    return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)


def _from_file(file: Path) -> ModuleType:
    packages = len(list(takewhile(lambda folder: (folder / _INIT).is_file(), file.parents[:-1])))
    levels = max(_levels(file), file.name == _INIT)
    depth = min(max(packages, levels), len(file.parents) - 1)
    _search_first(*[file.parent] * (not levels), file.parents[depth], Path.cwd())
    if not levels:
        # By its name alone, another module might be found.
        name = f"{file.stem}_from_file" if file.stem in sys.modules else file.stem
        return _executed(spec_from_file_location(name, file))
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, or a package's own `types.py` would hide Python's
    top = file.parents[depth - 1]
    inside = (file.parent if file.name == _INIT else file.with_suffix("")).relative_to(top)
    return importlib.import_module(".".join([_package(top), *inside.parts]))


def _package(folder: Path) -> str:
    """Return the name under which a folder can be imported: its own, unless another module has that."""
    spec = find_spec(folder.name) if folder.name.isidentifier() else None
    if spec is not None and str(folder) in list(spec.submodule_search_locations or ())[:1]:
        return folder.name
    name = f"package_{zlib.crc32(bytes(folder)):08x}"
    if name not in sys.modules:
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [str(folder)]
        _executed(spec_from_file_location(name, folder / _INIT) if (folder / _INIT).is_file() else spec)
    return name


def _executed(spec: ModuleSpec | None) -> ModuleType:
    assert spec is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        assert spec.loader is not None
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module

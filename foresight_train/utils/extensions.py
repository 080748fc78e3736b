"""Loading a user's extension from its import path."""

import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from foresight_train.utils.errors import InputError


def import_object(import_path: str, base_class: type | None = None) -> Any:
    """Return the object that `import_path` names.

    Args:
        import_path: `module:name` for a module that is installed or in the working directory,
            or `path/to/file.py:name`.
        base_class: If given, the object must be a subclass of it.

    Raises:
        InputError: The module or the name cannot be imported, or is not a `base_class`.
    """
    module, _, name = import_path.rpartition(":")
    file = Path(module).resolve() if module.endswith(".py") else None
    # Appended last, so that a user's file cannot shadow a library.
    if (directory := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(directory)
    try:
        if file and Path(getattr(resolve_name(file.stem), "__file__", "")).resolve() != file:
            raise ImportError(f"the module name '{file.stem}' already refers to another file")
        value = resolve_name(f"{file.stem if file else module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import '{import_path}' as MODULE:NAME: {error}") from None
    if base_class and not (isinstance(value, type) and issubclass(value, base_class)):
        raise InputError(f"'{import_path}' must be a subclass of {base_class.__name__}.")
    return value

"""One module per op family, with the support rules beside the lowering. Private."""

import importlib
import pkgutil

__all__: list[str] = []

# Importing a family registers its ops.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

"""Installs a package for one test, as pip would: its modules and a dist-info folder on sys.path."""

import contextlib
import importlib
import sys

from fastfusion import plugins


@contextlib.contextmanager
def installed_package(folder, name, source, entry_points):
    """`source` becomes the module `name`. `entry_points` is the text of entry_points.txt."""
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)
    (folder / f"{name}.py").write_text(source)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    plugins.installed.cache_clear()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.modules.pop(name, None)
        plugins.installed.cache_clear()

"""Where the package's own source is."""

from pathlib import Path

PACKAGE_ROOT = Path(__file__).absolute().parent.parent

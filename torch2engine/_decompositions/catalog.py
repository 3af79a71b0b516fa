from typing import Any
DECOMPOSITIONS: dict[object, Any] = {}

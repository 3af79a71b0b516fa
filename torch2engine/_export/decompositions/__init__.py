"""torch functions written with other torch functions, so that they can be exported."""

"""The steps of a conversion, a load and a refit, put together."""

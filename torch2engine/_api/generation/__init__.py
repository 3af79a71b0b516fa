"""Step-by-step decoding of transformers models on engines. Only a program that uses transformers imports this."""

"""Users' own Python code, as text that can be stored in a run and sent to workers."""

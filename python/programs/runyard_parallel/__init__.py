"""The runner of parallel steps. It needs only the standard library, and pandas for a table."""

"""AutoML for tables, as three kinds of run: `prepare`, many of `trial`, and `finish`."""

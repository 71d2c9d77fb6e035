"""Runs a Spark application on a standalone cluster that lives as long as its job."""

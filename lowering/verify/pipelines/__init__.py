"""The check of a model of several dispatches."""

"""Joins the graphs of a pipeline's steps into one, by the bytes that pass between them."""

"""Evaluation of const-expressions and override-expressions."""

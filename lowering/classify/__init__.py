"""Classifying: chooses TFLite operations for formulas, the general ones first and names after."""

from lowering.classify.fragments import Fragment, classify

__all__ = ["Fragment", "classify"]

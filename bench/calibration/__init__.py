"""Fits the worker model's constants to published runs, and checks them on runs left out."""

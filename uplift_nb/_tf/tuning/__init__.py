"""Searches for a faster pipeline that gives the same elements, and writes it as code."""

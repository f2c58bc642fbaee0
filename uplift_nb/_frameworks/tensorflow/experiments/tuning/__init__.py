"""Searches for a faster pipeline that gives the same elements."""

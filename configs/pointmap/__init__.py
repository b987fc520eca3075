"""Recipes for pointmap regression: DUSt3R and MASt3R."""

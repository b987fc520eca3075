"""Pointmap regression from two views: DUSt3R and MASt3R."""

"""Plumbing: files, buckets, output folders, the stage cache, pools and logging."""

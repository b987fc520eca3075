"""Generated furnished rooms with exact depth, pose and labels."""

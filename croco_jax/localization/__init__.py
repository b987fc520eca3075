"""The motion between the consecutive frames of a sequence."""

"""File formats: images, video, flow, calibrations, trajectories, tables and timestamps."""

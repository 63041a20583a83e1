"""What the paths and the encodings cost on this job, in the terms that the planner knows."""
